"""A course as a Loader's state holds it. The keys are a stored format."""

import base64
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loaderspec.specs._order import Course, Epochs, Owed, Stage, Start, Track
from loaderspec.specs._steering.sources import Source, mixture_facts

_SORTED = re.compile(r"(?:(?P<bucket>bucketed)|\w+ by tokens)(?: of (?P<inner>.*))? at (?:(?P<budget>\d+) tokens)?.*")


class Saved(NamedTuple):
    """How a run drew and batched its rows when a state was saved. One on a bare dataset has a course of one track.

    Attributes:
        epochs: None for a stream.
        batch_size: None if the state does not say.
    """

    course: Course
    epochs: Epochs | None
    is_bare: bool
    batch_size: int | None
    drop_last: bool
    bucket: bool
    max_tokens: int | None


def write_course(
    course: Course, sources: Sequence[Source], orders: Sequence[str], fingerprint: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns a course as plain values, given today's sources and each track's order."""
    # The fingerprint beside the course already has the facts of most sources.
    are_listed = sources[0].name is None or bool(mixture_facts(fingerprint))
    tracks = []
    for track, order in zip(course.tracks, orders):
        known = track.known_by if track.place is None else {**sources[track.place].known_by, "order": order}
        if track.place is not None and are_listed:
            known = {key: value for key, value in known.items() if key != "facts"}
        if_any = {"drawn": track.drawn, "owed": track.owed and _packed(track.owed), "began_alone": track.began_alone}
        tracks.append({"name": track.name, "place": track.place, **known, **{k: v for k, v in if_any.items() if v}})
    return {
        "tracks": tracks,
        "stages": [[int(start), list(map(float, weights))] for start, weights in course.stages],
        "start": list(course.start),
        "history": list(map(list, course.history)),
        **({"cuts": list(map(int, course.cuts))} if course.cuts else {}),
    }


def read_course(state: Mapping[str, Any]) -> Saved:
    sorting, size = _SORTED.fullmatch(state["order"]), state.get("epoch_rows")
    found = sorting.groupdict() if sorting else {}
    if (saved := state.get("course")) is None:
        plain = "sequential" if state["order"].startswith("sequential") else "shuffled"
        order = "" if size is None else (found["inner"] or plain) if found else state["order"]
        only = {"name": None, "place": 0, "began_alone": True, "order": order, "own_data": state.get("own_data", {})}
        saved = {"tracks": [only], "stages": [[0, [1.0]]], "start": [0, 0, 0], "history": [], "first_end": size}
    stages = tuple(Stage(start, tuple(weights)) for start, weights in saved["stages"])
    tracks = tuple(_read_track(track, state["fingerprint"]) for track in saved["tracks"])
    history, cuts = tuple(map(tuple, saved["history"])), tuple(saved.get("cuts", ()))
    course = Course(tracks, stages, Start(*saved["start"]), history, cuts)
    return Saved(
        course,
        epochs=None if size is None else Epochs(course.start, saved["first_end"], size),
        is_bare="course" not in state,
        batch_size=state.get("batch_size"),
        drop_last=saved.get("drop_last", False),
        bucket=bool(found.get("bucket")),
        max_tokens=int(found["budget"]) if found.get("budget") else None,
    )


def _read_track(track: Mapping[str, Any], fingerprint: Mapping[str, Any]) -> Track:
    known = {key: track[key] for key in ("facts", "own_data", "order") if key in track}
    if "facts" not in known:
        is_bare = track["name"] is None
        known["facts"] = fingerprint if is_bare else mixture_facts(fingerprint)[-1][f"source {track['place']}"]
    owed = _unpacked(track["owed"]) if "owed" in track else None
    return Track(track["name"], track["place"], track.get("drawn", 0), owed, "began_alone" in track, known)


def _packed(owed: Owed) -> dict[str, Any]:
    """Keeps a bit for each draw from the first that is owed."""
    bits = np.zeros(owed.stop - owed.draws[0], bool)
    bits[owed.draws - owed.draws[0]] = True
    text = base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode()
    return {"first": int(owed.draws[0]), "stop": owed.stop, "bits": text}


def _unpacked(owed: Mapping[str, Any]) -> Owed:
    bits = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(owed["bits"])), np.uint8))
    return Owed(owed["first"] + np.flatnonzero(bits), owed["stop"])
