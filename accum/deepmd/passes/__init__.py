"""The passes that DeePMD-kit's models run: frames joined, a frame cut, and layers in pieces."""
