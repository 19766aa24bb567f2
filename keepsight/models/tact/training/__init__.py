"""Training and calibration that are particular to TACT."""
