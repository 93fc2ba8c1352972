"""Make src/fewbox/classes/wordnet.xz and its notice from the WordNet 3.0 database.

    apt-get install wordnet-base
    python scripts/make_wordnet_table.py /usr/share/wordnet

The table has a line for each noun concept: its id, its hypernyms, its words and the start of its
definition, with tabs between them. Each word carries the rank of this sense among those of its spelling.
"""

import lzma
import sys
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fewbox.classes.tree import spelling
from fewbox.classes.wordnet import TABLE

PHYSICAL_ENTITY = "00001930"
DEFINITION_LENGTH = 56
# WordNet's lexicographer files, in the order in which people draw boxes around their members.
TOPS, ANIMAL, ARTIFACT, BODY, FOOD, OBJECT, PERSON, PLANT = 3, 5, 6, 8, 13, 17, 18, 20
LIKELY_FILES = (TOPS, ANIMAL, FOOD, ARTIFACT, PLANT, BODY, OBJECT, PERSON)
COMMON = 3  # uses in WordNet's tagged texts, from which a sense's count says more than its file


@dataclass(frozen=True)
class Concept:
    file: int
    words: list[str]
    hypernyms: list[str]
    is_instance: bool  # a named person or place
    definition: str


def records(path: Path) -> list[str]:
    return [line for line in path.read_text().splitlines() if not line.startswith(" ")]


def read_concepts(folder: Path) -> dict[str, Concept]:
    concepts = {}
    for line in records(folder / "data.noun"):
        head, gloss = line.split(" | ", 1)
        offset, file, _, word_count, *rest = head.split()
        end = 2 * int(word_count, 16)
        pointers = list(zip(rest[end + 1 :: 4], rest[end + 2 :: 4], strict=True))
        concepts[offset] = Concept(
            int(file),
            rest[:end:2],
            [target for kind, target in pointers if kind in ("@", "@i")],
            any(kind == "@i" for kind, _ in pointers),
            textwrap.shorten(gloss.partition(";")[0], DEFINITION_LENGTH, placeholder="..."),
        )
    return concepts


def rank_senses(folder: Path, concepts: dict[str, Concept]) -> dict[str, list[str]]:
    """The senses of each spelling, with the one that a class name most likely means first."""

    @cache
    def is_physical(offset: str) -> bool:
        return offset == PHYSICAL_ENTITY or any(map(is_physical, concepts[offset].hypernyms))

    uses = {}
    for key, number, count in map(str.split, records(folder / "cntlist.rev")):
        if "%1:" in key:  # a noun
            uses[key.partition("%")[0], int(number)] = int(count)

    senses = defaultdict(list)
    for word, _, count, *rest in map(str.split, records(folder / "index.noun")):
        for number, offset in enumerate(rest[-int(count) :], 1):
            concept, used = concepts[offset], uses.get((word, number), 0)
            likely = concept.file in LIKELY_FILES
            order = (
                concept.is_instance,
                not (is_physical(offset) and likely),
                -used if used >= COMMON else 0,
                LIKELY_FILES.index(concept.file) if likely else len(LIKELY_FILES),
                number,
            )
            senses[spelling(word)].append((order, offset))
    return {word: list(dict.fromkeys(offset for _, offset in sorted(own))) for word, own in senses.items()}


def main(folder: Path) -> None:
    concepts = read_concepts(folder)
    senses = rank_senses(folder, concepts)
    lines = []
    for offset, concept in concepts.items():
        words = " ".join(f"{word}:{senses[spelling(word)].index(offset)}" for word in concept.words)
        lines.append(f"{offset}\t{' '.join(concept.hypernyms)}\t{words}\t{concept.definition}\n")
    TABLE.write_bytes(lzma.compress("".join(lines).encode(), preset=9))

    header = [line for line in (folder / "data.noun").read_text().splitlines() if line.startswith(" ")]
    notice = [line.strip().partition(" ")[2] for line in header]
    preface = [f"{TABLE.name} is derived from WordNet 3.0, whose notice follows.", ""]
    TABLE.with_name("wordnet-notice.txt").write_text("\n".join(preface + notice) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
