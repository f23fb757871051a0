"""Write a small genome, and reads of three samples that each differ from it in some places, into data/."""

import random
from pathlib import Path

GENOME_LENGTH, READ_LENGTH, READS, VARIANTS = 5000, 100, 400, 12


def mutated(bases, count, dice):
    bases = list(bases)
    for place in dice.sample(range(len(bases)), count):
        bases[place] = dice.choice([base for base in "ACGT" if base != bases[place]])
    return "".join(bases)


def reads_of(genome, seed):
    dice = random.Random(seed)
    own = mutated(genome, VARIANTS, dice)
    for number in range(READS):
        start = dice.randrange(len(own) - READ_LENGTH)
        read = mutated(own[start : start + READ_LENGTH], dice.randrange(2), dice)
        yield f"@read{number}\n{read}\n+\n{'I' * READ_LENGTH}\n"


if __name__ == "__main__":
    genome = "".join(random.Random(0).choices("ACGT", k=GENOME_LENGTH))
    Path("data/samples").mkdir(parents=True, exist_ok=True)
    Path("data/genome.fa").write_text(f">chr1\n{genome}\n")
    for sample in "ABC":
        Path(f"data/samples/{sample}.fastq").write_text("".join(reads_of(genome, sample)))
