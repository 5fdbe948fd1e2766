"""Verdicts and timings on live jobs. Load can fail any of them, so they are no part of the gate.

`benches/run accuracy live` runs them many times, and gives the rate at which each passes.
"""
