"""A study's documents: those that its corpus gives, or those that the study drew when it began."""

import base64
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus import stored
from kimi_k3.experiments.corpus.documents import Document, corpus_hash
from kimi_k3.experiments.corpus.reading import Reading
from kimi_k3.experiments.sweep.store import Store, sound_table
from kimi_k3.experiments.upgrades.documents import upgrade

Tell = Callable[[Any], Any]  # gives every process the first one's value


class Drawn(NamedTuple):
    documents: list[Document]
    origin: stored.Origin | None  # None if the folder has these documents already


def draw_documents(study: str, reading: Reading, store: Store, tell: Tell) -> Drawn:
    """Documents that are not the folder's are returned too. The folder refuses them, as it does other arms."""
    begun = tell(store.setting("study") == study and store.setting("corpus"))
    documents: list[Document] = []
    failure = None
    try:
        documents = reading.documents()
    except K3Error as error:
        failure = error
    if begun and begun != corpus_hash(documents):
        if not tell((store.out / stored.FILE).exists()):
            documents = upgrade(store.out, begun, reading, documents, failure)
        elif contents := tell(_stored_contents(reading, store)):
            reading.account.note(f"This study goes on with the tokens that it drew, from its {stored.FILE}")
            return Drawn(stored.read_documents(base64.b64decode(contents), reading.model), None)
    if failure:
        raise failure
    return Drawn(documents, stored.Origin.of(reading, documents))


def _stored_contents(reading: Reading, store: Store) -> str | None:
    """The folder's documents, if they were drawn from this very corpus. Other processes are sent them as text."""
    path = store.out / stored.FILE
    with contextlib.suppress(K3Error):
        sound_table(path)
        if (origin := stored.read_origin(store.out)) and origin.is_given_again(reading):
            return base64.b64encode(path.read_bytes()).decode()
    return None
