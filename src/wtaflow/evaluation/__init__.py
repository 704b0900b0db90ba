"""Scoring samples against real data: feature spaces, references and scores."""
