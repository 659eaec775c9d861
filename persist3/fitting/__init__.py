"""Calibration and enrolment: from labelled prompts to a bundle."""
