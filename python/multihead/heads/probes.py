"""The built-in inputs: repeated random tokens, a passage, and subject-verb sentences."""

import random

from .tokens import Encoder, Tokens
from .treebank import SUBJECT_VERB, Arc, Sentence

PASSAGE = (
    "Every evening, the keeper of the Harwick lighthouse climbed the stairs and lit the lamp. "
    "Ships that passed the rocks in winter trusted its beam more than their charts. One night a "
    "storm broke the glass, and the wind put out the flame. So the keeper of the Harwick "
    "lighthouse climbed the stairs again, carrying a lantern, and she held it up until dawn. "
    "Not one ship was lost."
)

SAMPLE_SENTENCE = Sentence(
    str.split("Today the teacher who helped the farmers at the market laughs ."),
    [Arc(SUBJECT_VERB, 2, 10)],
)

_OPENERS = (
    "",
    "today",
    "in the morning",
    "everyone knows that",
    "when the rain stops ,",
    "as far as the neighbours can tell ,",
)
_PEOPLE = ("teacher", "farmer", "pilot", "doctor", "student", "painter", "driver", "lawyer")
_PLACES = ("garden", "station", "market", "bridge", "school", "village", "tower", "river")
_ADJECTIVES = ("", "", "young", "tired", "famous", "quiet")
_VERBS = ("laugh", "wait", "complain", "arrive", "sing", "return", "listen", "disappear")
_ENDINGS = ("", "again", "at noon", "without a reason", "near the door")

# What stands between subject and verb. Its nouns have the number that the subject has not.
_BETWEEN = (
    "",
    "often",
    "near the {place}",
    "beside the old {person}",
    "that the {person} met",
    "from the {place} behind the {person}",
    "who helped the {person} at the {place}",
    "that the {person} from the small {place} hired",
)


def repeated_tokens(encoder: Encoder, length: int, sequences: int) -> list[Tokens]:
    """Each sequence is up to `length` distinct random tokens, twice."""
    draw = random.Random(0)
    length = min(length, encoder.room // 2, len(encoder.ordinary_ids))
    halves = [draw.sample(encoder.ordinary_ids, length) for _ in range(sequences)]
    return [
        encoder.frame(half * 2, [" " + encoder.tokenizer.decode([id]).strip() for id in half] * 2)
        for half in halves
    ]


def agreement_sentences(each: int = 16) -> list[Sentence]:
    """Neither a fixed position, nor a fixed offset, nor the nearest noun finds their subjects."""
    draw = random.Random(0)
    sentences = []
    for between in _BETWEEN * each:
        own, other = draw.sample(["", "s"], 2)
        subject, person = draw.sample(_PEOPLE, 2)
        start = f"{draw.choice(_OPENERS)} the {draw.choice(_ADJECTIVES)} {subject}{own}".split()
        middle = between.format(person=person + other, place=draw.choice(_PLACES) + other).split()
        end = f"{draw.choice(_VERBS)}{other} {draw.choice(_ENDINGS)} .".split()
        words = [start[0].capitalize(), *start[1:], *middle, *end]
        arc = Arc(SUBJECT_VERB, len(start) - 1, len(start) + len(middle))
        sentences.append(Sentence(words, [arc]))
    return sentences
