"""Masks what looks like a secret in a command line, since reports get shared."""

import os
import re
import shlex
from collections.abc import Sequence

MASK = "***"
_LONGEST = 4000  # characters of an argument, and of the command
_SHORTEST_FROM_THE_ENVIRONMENT = 8

_SECRET_WORD = re.compile(
    r"(api|access|secret|private|auth|hf|wandb)?(key|token)|secrets?|pass(word|wd|phrase)?|pwd?"
    r"|cred(ential)?s?|auth(orization)?|bearer|cookie|dsn|webhook|sig(nature)?|sas"
)
_HARMLESS_NAME = re.compile(
    r"(pad|eos|bos|unk|sep|cls|mask|per|text|label|sort|input|output|image|metric) (token|key)\b"
    r"|(key|token) (id|dim|size|len|length|budget|count|dropout)$"
)
_NAME = re.compile(r"""(?<![\w.-])([\w.-]+)\\?["']?\s*[=:]\s*""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|(?i:bearer |basic )?[^\s,&;}]+""")
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # a URL's user and password
    r"|(?<=hooks\.slack\.com/)\S+|(?<=/webhooks/)\S+"
    r"|\b(hf_[A-Za-z0-9]{16}|sk-[\w-]{16}|gh[pousr]_\w{16}|github_pat_|glpat-|xox[a-z]-|AIza[\w-]{30}"
    r"|A[KS]IA[A-Z0-9]{12}|eyJ[\w-]{8,}\.|wandb_v1_)[\w.-]*"
    r"|(?<![\w/.-])([0-9a-f]{32,}|(?=\w*[a-z])(?=\w*[A-Z])(?=\w*\d)[A-Za-z0-9]{28,})(?![\w/.-])"
)


def _names_a_secret(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    is_harmless = "access" not in words and _HARMLESS_NAME.search(" ".join(words))
    return any(map(_SECRET_WORD.fullmatch, words)) and not is_harmless


def _masked(argument: str, known: Sequence[str]) -> str:
    for secret in known:
        argument = argument.replace(secret, MASK)
    argument = _SECRET_TEXT.sub(MASK, argument[:_LONGEST])
    for name in reversed(list(_NAME.finditer(argument))):
        if _names_a_secret(name[1]) and (value := _VALUE.match(argument, name.end())):
            is_all_of_it = argument[: name.start()] in ("", "+", "++")
            argument = argument[: name.end()] + MASK + argument[value.end() :] * (not is_all_of_it)
    return argument


def masked_command(words: Sequence[str]) -> str:
    known = [
        value
        for name, value in os.environ.items()
        if _names_a_secret(name) and name != "PWD" and len(value) >= _SHORTEST_FROM_THE_ENVIRONMENT
    ]
    shown, follows_a_flag = [], False
    for word in words:
        is_its_value = follows_a_flag and not word.startswith("--")
        text = MASK if is_its_value else _masked(word, known)
        is_plain = shlex.quote(bare := text.replace(MASK, "x")) == bare
        shown.append(text if is_plain else shlex.quote(text))
        follows_a_flag = word.startswith("-") and "=" not in word and _names_a_secret(word)
    return " ".join(shown)[:_LONGEST]
