"""Find a model's tensors among a file's, whatever prefixes the two sides give them."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from robusttrain.checkpoint.weights import Weights
from robusttrain.wording import listed, says

# DataParallel, DDP, torch.compile, FSDP and activation checkpointing add these, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_AVERAGE = "ema|swa|averaged?|avg"
_USUAL = re.compile(r"((state_dict|model|model_state|model_state_dict|net|network)\.)*")

Place = tuple[str, str]  # a prefix in the file, and the prefix in the model that it stands for


@dataclass(frozen=True)
class Match:
    tensors: dict[str, Tensor]
    """The chosen part of the file, under the model's names. The shapes may differ."""
    where: str = ""
    choice: str = ""
    """Why this part, if there were several."""
    is_guess: bool = False
    target: str = ""
    """The prefix of the model's part that the file is for."""

    def is_poor(self, names: Collection[str], missing: Collection[str]) -> bool:
        """A backbone's file leaves much of the model as built, but must fill the backbone."""
        lacks_most = 2 * len(missing) > len(names)
        if not self.target:
            return lacks_most
        part = {name for name in names if _plain(name).startswith(self.target)}
        return 10 * len(part.intersection(missing)) > len(part) or (lacks_most and len(part) < 10)


def match_names(own: Mapping[str, Tensor], weights: Weights) -> Match:
    stored = weights.tensors
    if weights.entries is None and own.keys() <= stored.keys():
        return Match(dict(stored))
    theirs, ours = _by_plain_name(stored), _by_plain_name(own)
    votes = _votes(
        {plain: stored[name].shape for plain, name in theirs.items()},
        {plain: own[name].shape for plain, name in ours.items()},
        [_plain(entry) for entry in weights.entries or [""]],
    )

    def is_average(place: Place) -> bool:
        known = weights.average
        return place[0].startswith(known) if known else says(place[0], _AVERAGE)

    def rank(place: Place) -> tuple[int, int, bool, bool]:
        is_usual = bool(_USUAL.fullmatch(place[0]))
        return votes[place], -place[1].count("."), is_average(place), is_usual

    def renamed(place: Place) -> dict[str, Tensor]:
        inside = {place[1] + k[len(place[0]) :]: v for k, v in theirs.items() if _is_in(k, place)}
        return {ours.get(plain, plain): stored[name] for plain, name in inside.items()}

    def shown(place: Place) -> str:
        return _as_written(place[0], next(v for k, v in theirs.items() if _is_in(k, place)))

    if not votes:
        return Match({})
    best, *others = sorted(votes, key=rank, reverse=True)
    tensors, source, target = renamed(best), shown(best), best[1].rstrip(".")
    where = f", entry {source}" * bool(source) + f", into the model's {target}" * bool(target)
    twins = [p[1].rstrip(".") for p in others if p[0] == best[0] and votes[p] == votes[best]]
    if twins:
        choice = f"They fit {listed(twins, 3)} just as well. To load them there, do so in "
        return Match(tensors, where, f"{choice}build_model.", True, best[1])
    rivals = [
        place
        for place in others
        if place[1] == best[1] and 2 * votes[place] >= votes[best] and shown(place)
        if _differ(renamed(place), tensors)
    ]
    if not rivals:
        return Match(tensors, where, target=best[1])
    reasons = ("it fits more of the model", "", "it is the moving average", "it has the usual name")
    ranks = zip(reasons, rank(best), rank(rivals[0]), strict=True)
    reason = next((reason for reason, first, second in ranks if first != second), None)
    choice = (
        f"The file also holds {listed([shown(place) for place in rivals], 4)}. "
        f"{source or 'The outermost'} was taken because {reason or 'it comes first'}; for another, "
        f"give {weights.path}#{shown(rivals[0])}."
    )
    return Match(tensors, where, choice, reason is None, best[1])


def _votes(
    theirs: Mapping[str, torch.Size], ours: Mapping[str, torch.Size], entries: list[str]
) -> dict[Place, int]:
    """For each believable pair of prefixes, how many tensors then agree in name and shape."""
    targets, counts = defaultdict(list), Counter[Place]()
    for name, shape in ours.items():
        for prefix, rest in _splits(name):
            targets[rest, shape].append(prefix)
    for name, shape in theirs.items():
        for prefix, rest in _splits(name):
            counts.update((prefix, target) for target in targets.get((rest, shape), ()))
    in_file, in_model = (
        Counter(prefix for name in names for prefix, _ in _splits(name)) for names in (theirs, ours)
    )
    longest_first = sorted(entries, key=len, reverse=True)

    def is_believable(source: str, target: str, count: int) -> bool:
        """Unrelated networks share a layer here and there, so a small overlap proves nothing."""
        fills_target = 2 * count >= in_model[target]
        if target and (count < 2 or not fills_target):
            return False
        entry = next((entry for entry in longest_first if source.startswith(entry)), source)
        return 4 * count >= in_file[entry] or (not target and (fills_target or source == entry))

    return {place: count for place, count in counts.items() if is_believable(*place, count)}


def _splits(name: str) -> Iterator[tuple[str, str]]:
    for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
        yield name[:start], name[start:]


def _is_in(name: str, place: Place) -> bool:
    return name.startswith(place[0])


def _plain(name: str) -> str:
    # timm's feature extractors rename "stages.0" to "stages_0".
    return re.sub(r"_(\d+\.)", r".\1", _WRAPPERS.sub("", name))


def _by_plain_name(names: Collection[str]) -> dict[str, str]:
    """Names that would become equal stay as they are."""
    plain = {name: _plain(name) for name in names}
    counts = Counter(plain.values())
    return {short if counts[short] == 1 else name: name for name, short in plain.items()}


def _as_written(plain_prefix: str, name: str) -> str:
    fitting = [prefix for prefix, _ in _splits(name) if _plain(prefix) == plain_prefix]
    return (fitting[-1] if fitting else plain_prefix).rstrip(".")


def _differ(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> bool:
    return any(not torch.equal(one[name], other[name]) for name in one.keys() & other.keys())
