"""A study's documents: those that its corpus gives, or those that the study drew when it began."""

import base64
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus import stored
from kimi_k3.experiments.corpus.documents import Document, corpus_hash
from kimi_k3.experiments.corpus.reading import Reading
from kimi_k3.experiments.corpus.released import released_draw
from kimi_k3.experiments.sweep.store import Store, sound_table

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
            documents = _of_a_release(reading, documents, failure, begun, store)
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


def _of_a_release(
    reading: Reading, today: list[Document], failure: K3Error | None, digest: str, store: Store
) -> list[Document]:
    outcome = "It is not resumed, and its folder is left as it is. Choose another --out."
    if failure:
        raise K3Error(
            f"{failure} So the study in {store.out}, which an earlier release began, has other tokens. {outcome}"
        )
    if (documents := released_draw(reading, today, digest)) is not None:
        reading.account.note("This study goes on with the sample that an earlier release drew")
        return documents
    raise K3Error(
        f"{store.out} holds a study that an earlier release began, and its corpus differs from what these files and "
        "flags give. Unless they have changed, that release misread the corpus, and its figures are wrong; "
        f"CHANGELOG.md lists what is read differently now. {' '.join([*reading.account.remarks(), outcome])}"
    )
