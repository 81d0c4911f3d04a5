"""The record of a run, and the folder that holds a study's records."""
