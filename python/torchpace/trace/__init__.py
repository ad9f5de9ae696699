"""Diagnoses, cleans and summarizes PyTorch profiler traces. Work on files does not import torch."""

from ._diagnose import diagnose
from ._diagnosis import Diagnosis
from ._filter import FilterResult, filter_streams
from ._profiler import events, handler, profile
from ._summarize import summarize
from ._summary import Summary

__all__ = [
    "Diagnosis",
    "FilterResult",
    "Summary",
    "diagnose",
    "events",
    "filter_streams",
    "handler",
    "profile",
    "summarize",
]
