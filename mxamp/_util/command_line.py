"""The words of `mxamp run`, some of which matter before MXNet is imported."""

from __future__ import annotations


def split_after_script(words: list[str]) -> tuple[list[str], list[str]]:
    """Whatever follows a script is the script's, even "--" and "-h", so argparse never sees it."""
    end = 1
    while end < len(words) and words[end].startswith("-") and words[end] != "--":
        end += 2 if words[end] in ("--amp", "--exclude", "--report") else 1
    end += 2 if words[end : end + 1] == ["--"] else 1
    return words[:end], words[end:]


def runs_fastest(words: list[str]) -> bool:
    own = split_after_script(words)[0]
    is_chosen = "--amp=fastest" in own or ("--amp", "fastest") in zip(own, own[1:])
    return words[:1] == ["run"] and is_chosen
