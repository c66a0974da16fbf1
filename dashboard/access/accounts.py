"""Store the user accounts and sign-in sessions of a shared server in its library."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.store.filesystem import list_directory, make_directory, path_exists
from nichelens.data.store.json_records import read_record, write_record

Role = Literal["viewer", "editor"]

NAME_PATTERN = re.compile(r"\w[\w.@+-]{0,99}")  # allows e-mail addresses, which single sign-on often sends
MIN_PASSWORD_LENGTH = 10
SESSION_LIFETIME_S = 14 * 24 * 3600
VIEWER_DENIED_MESSAGE = "Your account is read-only. Ask the server's administrator for the editor role."
READ_ONLY_MESSAGE = "This library is read-only. To change it, copy it to a writable directory and serve the copy."


@dataclass(frozen=True)
class User:
    """The sender of a request. On a server without accounts, this is an editor with an empty name."""

    name: str = ""
    role: Role = "editor"
    denial_message: str = VIEWER_DENIED_MESSAGE  # why a viewer cannot edit

    @property
    def can_edit(self) -> bool:
        return self.role == "editor"


class AccountRecord(Struct, frozen=True, kw_only=True):
    """One entry of accounts.json."""

    role: Role = field(name="role")
    password_hash: str | None = field(name="password", default=None)


class SessionRecord(Struct, frozen=True, kw_only=True):
    """The stored state of one signed-in browser."""

    user_name: str = field(name="name")
    password_hash_digest: str = field(name="password")  # a new password therefore invalidates the session
    started_at: float = field(name="began")


@dataclass(frozen=True)
class AccountStore:
    """The accounts and sessions of a library. Nothing is cached, so a change applies to the next request."""

    library: Library

    @property
    def is_enabled(self) -> bool:
        """Whether the library has ever had an account. Removing the last one therefore does not disable the login."""
        return path_exists(self.library.paths.accounts)

    def list_users(self) -> list[User]:
        return [User(name, account.role) for name, account in sorted(self._read_accounts().items())]

    def find_user(self, name: str) -> User | None:
        name = normalize_user_name(name)
        account = self._read_accounts().get(name)
        return User(name, account.role) if account else None

    def add_account(self, name: str, role: Role, password: str | None) -> User:
        """Create an account. With `password=None` it only assigns a role to a user whom a proxy authenticates."""
        name = normalize_user_name(name)
        password_hash = None if password is None else _hash_password(password)
        if not NAME_PATTERN.fullmatch(name):
            raise NichelensError(f"{name!r} is not a valid account name. Use up to 100 letters, digits and . _ @ + -")
        with self._edit_accounts() as accounts:
            if name in accounts:
                raise NichelensError(f"The account {name!r} already exists.")
            accounts[name] = AccountRecord(role=role, password_hash=password_hash)
        return User(name, role)

    def set_role(self, name: str, role: Role) -> None:
        with self._edit_accounts() as accounts:
            name = _resolve_account_name(accounts, name)
            accounts[name] = replace(accounts[name], role=role)

    def set_password(self, name: str, password: str) -> None:
        """Change the account's password, which invalidates all its sessions."""
        password_hash = _hash_password(password)
        with self._edit_accounts() as accounts:
            name = _resolve_account_name(accounts, name)
            accounts[name] = replace(accounts[name], password_hash=password_hash)

    def remove_account(self, name: str) -> None:
        with self._edit_accounts() as accounts:
            del accounts[_resolve_account_name(accounts, name)]

    def create_session(self, name: str, password: str) -> str | None:
        """Return the token of a new session, or None if `name` and `password` do not match an account."""
        from werkzeug.security import check_password_hash

        name = normalize_user_name(name)
        account = self._read_accounts().get(name)
        password_hash = account.password_hash if account else None
        # The dummy hash makes an unknown name take as long as a wrong password.
        if not check_password_hash(password_hash or _get_dummy_hash(), password) or not password_hash:
            return None
        self._remove_expired_sessions()
        token = secrets.token_urlsafe(32)
        digest = _compute_sha256(password_hash)
        session = SessionRecord(user_name=name, password_hash_digest=digest, started_at=time.time())
        write_record(self._get_session_path(token), session)
        return token

    def find_session_user(self, token: str) -> User | None:
        """Return the user of the session `token`, or None if it is unknown, expired or invalidated."""
        try:
            session = read_record(self._get_session_path(token), SessionRecord)
        except NichelensError:
            return None
        account = self._read_accounts().get(session.user_name)
        if account is None or _compute_sha256(account.password_hash or "") != session.password_hash_digest:
            return None
        return User(session.user_name, account.role) if time.time() < session.started_at + SESSION_LIFETIME_S else None

    def delete_session(self, token: str) -> None:
        self._get_session_path(token).unlink(missing_ok=True)

    @property
    def _accounts_path(self) -> Path:
        return self.library.paths.accounts / "accounts.json"

    def _get_session_path(self, token: str) -> Path:
        # Only a hash is stored, so a backup of the library discloses no valid token.
        return self.library.paths.accounts / f"session-{_compute_sha256(token)}.json"

    def _remove_expired_sessions(self) -> None:
        for path in list_directory(self.library.paths.accounts, "session-*"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - SESSION_LIFETIME_S:
                    path.unlink()

    def _read_accounts(self) -> dict[str, AccountRecord]:
        return read_record(self._accounts_path, dict[str, AccountRecord]) if path_exists(self._accounts_path) else {}

    @contextmanager
    def _edit_accounts(self) -> Iterator[dict[str, AccountRecord]]:
        """Yield the accounts by name under the lock, and store them if the block succeeds."""
        with self.library.get_lock("accounts"):
            accounts = self._read_accounts()
            yield accounts
            make_directory(self.library.paths.accounts)
            write_record(self._accounts_path, accounts)


def normalize_user_name(name: str) -> str:
    return name.strip().casefold()


def _resolve_account_name(accounts: dict[str, AccountRecord], name: str) -> str:
    """Return the normalized `name`. Raise NichelensError if it is not in `accounts`."""
    name = normalize_user_name(name)
    if name not in accounts:
        raise NichelensError(f"There is no account {name!r}. The accounts are {format_choices(sorted(accounts))}.")
    return name


def _hash_password(password: str) -> str:
    from werkzeug.security import generate_password_hash

    if len(password) < MIN_PASSWORD_LENGTH:
        raise NichelensError(f"A password needs at least {MIN_PASSWORD_LENGTH} characters.")
    return generate_password_hash(password, "scrypt")


@cache
def _get_dummy_hash() -> str:
    return _hash_password(secrets.token_hex())


def _compute_sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
