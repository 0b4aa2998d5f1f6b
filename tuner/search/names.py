"""The samplers' names, apart from them so that a command line can be parsed without importing Optuna."""

from enum import StrEnum


class SamplerName(StrEnum):
    GP = "gp"
    MODEL = "model"
    TPE = "tpe"
    RANDOM = "random"
