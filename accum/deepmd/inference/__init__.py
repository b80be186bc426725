"""Runs a trained model of DeePMD-kit's within the limit of memory: its commands, calculator and validation."""
