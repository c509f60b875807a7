"""Tokens and their rights. Only digests are stored."""

import asyncio
import hashlib
import logging
import os
import secrets
from dataclasses import asdict, dataclass, replace
from typing import Literal

from sqlalchemy import select

from tidewise.controller import schema
from tidewise.controller.refusal import RefusalError
from tidewise.controller.store import Store

Role = Literal["agent", "viewer", "operator"]

FIRST, FIRST_FILE = "admin", "token"
MAX_TOKENS = 1000

logger = logging.getLogger("tidewise.controller")


@dataclass(frozen=True)
class Token:
    name: str
    role: Role
    created: float
    expires: float | None = None

    def valid(self, now_s: float) -> bool:
        return self.expires is None or now_s < self.expires


class Access:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._writing = asyncio.Lock()
        self._tokens: dict[str, Token] = {}

    async def load(self, given: str | None, now_s: float) -> None:
        """`given` becomes the first operator's token. With none, and none stored, one is made."""
        for row in await self._store.read(select(schema.tokens)):
            self._tokens[row["digest"]] = Token(row["name"], row["role"], row["created"], row["expires"])
        if given and _digest(given) not in self._tokens:
            await self._save(FIRST, now_s, {_digest(given): Token(FIRST, "operator", now_s)})
        elif given and not self.check(given, now_s):
            logger.warning("TIDEWISE_TOKEN was rotated or revoked, and stays so. Set a new value to replace it")
        elif not self._tokens:
            secret, file = _secret(), self._store.folder / FIRST_FILE
            with open(file, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as handle:
                handle.write(secret + "\n")  # first, since a token that is stored but lost would lock everyone out
            await self._save(FIRST, now_s, {_digest(secret): Token(FIRST, "operator", now_s)})
            logger.info("Made an operator's token, which is in %s", file)

    def check(self, secret: str, now_s: float) -> Token | None:
        token = self._tokens.get(_digest(secret))
        return token if token and token.valid(now_s) else None

    def listing(self, now_s: float) -> list[Token]:
        return sorted((each for each in self._tokens.values() if each.valid(now_s)), key=lambda each: each.name)

    async def issue(self, name: str, role: Role, grace_s: float, now_s: float) -> str:
        """A new secret for the name. Its earlier ones last `grace_s` longer."""
        async with self._writing:
            if len(self.listing(now_s)) >= MAX_TOKENS:
                raise RefusalError(409, f"there are {MAX_TOKENS:,} tokens, which is the limit; revoke some")
            if role != "operator":
                self._keep_an_operator(name)
            secret = _secret()
            await self._save(name, now_s + grace_s, {_digest(secret): Token(name, role, now_s)})
            return secret

    async def revoke(self, name: str, now_s: float) -> None:
        async with self._writing:
            if not any(each.name == name for each in self.listing(now_s)):
                raise RefusalError(404, f"there is no token named {name!r}")
            self._keep_an_operator(name)
            await self._save(name, 0.0, {})

    def _keep_an_operator(self, losing: str) -> None:
        if {each.name for each in self._tokens.values() if each.role == "operator" and each.expires is None} == {
            losing
        }:
            raise RefusalError(409, f"{losing!r} is the last operator's token; make another first")

    async def _save(self, name: str, expires_s: float, new: dict[str, Token]) -> None:
        """Old secrets are remembered, so that one left in a start-up script does not come back to life."""
        changed = new | {
            digest: replace(token, expires=expires_s)
            for digest, token in self._tokens.items()
            if token.name == name and token.valid(expires_s)
        }
        rows = [{"digest": digest, **asdict(token)} for digest, token in changed.items()]
        await self._store.write(self._store.put(schema.tokens, rows))
        self._tokens |= changed


def _secret() -> str:
    return "tw_" + secrets.token_urlsafe(32)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
