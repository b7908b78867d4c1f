"""The kinds of head, and the score that earns each label."""

from typing import NamedTuple


class Kind(NamedTuple):
    label: str
    score: str
    threshold: float
    colour: str
    meaning: str


# The more telling kinds come first: a head with several labels is drawn as its first.
KINDS = (
    Kind("induction", "induction", 0.4, "#d9481c", "looks just past an earlier copy of the token"),
    Kind("duplicate", "duplicate", 0.4, "#b8428f", "looks at earlier copies of the token"),
    Kind("previous", "previous", 0.4, "#2468d6", "looks at the previous token"),
    Kind("next", "next", 0.4, "#0b8ea3", "looks at the next token"),
    Kind("subject_verb", "subject_verb", 0.5, "#1f8f4e", "links a subject and its verb"),
    Kind("uniform", "uniformity", 0.9, "#b57d00", "spreads its weight almost evenly"),
    Kind("sink", "sink", 0.6, "#7f8aa3", "rests on the first token, or on special tokens"),
)

# On fewer queries, or arcs, a head earns a label by luck.
FEWEST_QUERIES = 8

# By how much a subject-verb head must beat the best fixed offset.
BASELINE_MARGIN = 0.1
