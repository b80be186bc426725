"""Runs a trained model of DeePMD-kit's within the limit: its commands, calculator and validation."""
