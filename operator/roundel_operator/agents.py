"""Asks a job's worker 0 how far it has come. Training never waits for this."""

import logging

import aiohttp

from roundel.agent import protocol
from roundel.agent.protocol import Progress

_log = logging.getLogger(__name__)
_TIMEOUT = aiohttp.ClientTimeout(total=2)
_LARGEST_ANSWER = 1 << 16  # The answer comes from a user's pod.


async def ask_progress(session: aiohttp.ClientSession, address: str, token: str) -> Progress:
    """Everything is unknown if it gives no proper answer."""
    url = f"http://{protocol.endpoint(address, protocol.CONTROL_PORT)}{protocol.PROGRESS_PATH}"
    headers = {"Authorization": f"Bearer {token}"}
    try:
        async with session.post(url, headers=headers, timeout=_TIMEOUT, allow_redirects=False) as response:
            response.raise_for_status()
            length = min(response.content_length or 0, _LARGEST_ANSWER)
            return protocol.decode(Progress, await response.content.readexactly(length))
    except (aiohttp.ClientError, TimeoutError, EOFError, ValueError) as error:
        _log.debug("no progress from %s: %r", address, error)
        return Progress()
