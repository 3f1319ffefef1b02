"""Adding, listing and removing the broker users of sites and of people."""

from pathlib import Path

from yarl import URL

from fedq._access import files
from fedq._access.management import Management
from fedq._access.roles import Kind, holder_of, permissions_for
from fedq_common.errors import InvalidInput, NotFound
from fedq_common.transport.address import virtual_host
from fedq_protos.settings import unknown


class Accounts:
    def __init__(self, management: Management, kind: Kind) -> None:
        self._management, self._kind = management, kind

    async def logins(self) -> dict[str, str]:
        """Each broker user of this kind, with the name that it stands for."""
        users = await self._management.users()
        holders = {login: holder_of(login, users[login]) for login in sorted(users)}
        return {login: its[1] for login, its in holders.items() if its and its[0] == self._kind}

    async def add(self, name: str, urls: list[URL], file: Path) -> None:
        """The file is written first. If the broker then fails, `restore` finishes the job."""
        permissions, login = permissions_for(self._kind, name), urls[0].user or ""
        if await self._management.exists(login):
            if (await self.logins()).get(login) != name:
                raise self._taken(login)
            raise InvalidInput(
                f"the {self._kind} {name} has credentials already. For a new password, run "
                f"`fedq {self._kind} remove {name}` first"
            )
        files.write(file, files.text_of(self._kind, name, urls))
        await self._management.put_user(login, urls[0].password or "", permissions)

    async def restore(self, name: str, new: URL, kept: URL, file: Path) -> str:
        """Make the credentials in a file from before work, and return their password."""
        permissions, login = permissions_for(self._kind, name), new.user or ""
        if not kept.password or (kept.user, virtual_host(kept)) != (login, virtual_host(new)):
            raise files.not_theirs(name, file)
        held = (await self._management.users()).get(login)
        is_another = held and holder_of(login, held) != (self._kind, name)
        if is_another or await self._management.is_used_elsewhere(login):
            raise self._taken(login)
        await self._management.put_user(login, kept.password, permissions)
        return kept.password

    async def remove(self, name: str) -> None:
        known = await self.logins()
        if not (logins := [login for login in known if known[login] == name]):
            raise NotFound(unknown(self._kind, name, set(known.values())))
        for login in logins:
            if await self._management.is_used_elsewhere(login):
                raise InvalidInput(
                    f"the broker user {login} has other rights too; remove it with rabbitmqctl"
                )
        for login in logins:
            await self._management.delete_user(login)

    def _taken(self, login: str) -> InvalidInput:
        way_out = "give this site another with --login" if self._kind == "site" else "pick another"
        return InvalidInput(f"the broker has a user {login} for something else; {way_out}")
