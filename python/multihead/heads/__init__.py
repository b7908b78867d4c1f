"""What each head of a trained transformers model does, measured while its attention runs."""

from .report import Ablation, Head, Relation, Report
from .scores import score_tokens
from .survey import DEFAULT_MODEL, scan

__all__ = ["DEFAULT_MODEL", "Ablation", "Head", "Relation", "Report", "scan", "score_tokens"]
