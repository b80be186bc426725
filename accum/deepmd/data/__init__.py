"""This package chooses the frames of each batch, reads them, and finds their neighbours."""
