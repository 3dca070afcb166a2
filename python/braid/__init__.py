"""Train, fine-tune and sample from hybrid language models. docs/python.md is the manual."""

from ._library import Error, InputError, version
from .documents import Completion, Document, Scores
from .model import Model, load
from .runs import train

__all__ = ["Completion", "Document", "Error", "InputError", "Model", "Scores", "load", "train", "version"]
