"""A report as one HTML file. The page's script writes all of the user's text, and only as text."""

import base64
import html
import json
import zlib
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, Any

import numpy as np

from ..kinds import KINDS

if TYPE_CHECKING:
    from ..report import Pattern

_SCRIPTS = ("common.js", "pattern.js", "report.js")


def render_page(report: dict[str, Any], patterns: Sequence["Pattern"]) -> str:
    data = _rounded(report) | {
        "kinds": [kind._asdict() for kind in KINDS],
        "patterns": [_packed(pattern) for pattern in patterns],
    }
    return Template(_asset("report.html")).substitute(
        style=_asset("report.css"),
        script="\n".join(map(_asset, _SCRIPTS)),
        # With no "<" in it, no text can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def render_frame(page: str) -> str:
    """The page for a notebook, kept apart from the notebook's styles and scripts."""
    return (
        '<iframe title="Attention heads" sandbox="allow-scripts" '
        f'style="width:100%;height:900px;border:0" srcdoc="{html.escape(page)}"></iframe>'
    )


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _rounded(value: Any) -> Any:
    return json.loads(
        json.dumps(value), parse_float=lambda x: round(float(x), 4), parse_constant=lambda _: None
    )


def _packed(pattern: "Pattern") -> dict[str, Any]:
    """Three planes of bytes, deflated: sqrt(weight), and the key's low and high byte."""
    levels = np.rint(np.sqrt(np.nan_to_num(pattern.weights)) * 255).astype(np.uint8)
    levels[levels < 8] = 0  # under 0.001: nobody would see it, and zeros pack well
    keys = np.where(levels > 0, pattern.keys, 0)
    planes = np.stack([levels, keys & 255, keys >> 8]).astype(np.uint8)
    return {
        "title": pattern.title,
        "pieces": pattern.pieces,
        "special": [index for index, special in enumerate(pattern.special) if special],
        "omitted": pattern.omitted,
        "query": pattern.query,
        "top": pattern.keys.shape[-1],
        "packed": base64.b64encode(zlib.compress(planes.tobytes())).decode(),
    }
