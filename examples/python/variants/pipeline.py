"""Variant calling, with the steps of Snakemake's tutorial: map reads, sort and index them, call variants, plot.

It needs bwa, samtools and bcftools. Run `python simulate.py` once, for data, and then `python pipeline.py`.
Add "C" to SAMPLES and run it again: only the new sample is mapped.
"""

import sys

from dagman import Workflow

SAMPLES = ["A", "B"]
MUTATION_RATE = 0.001
THREADS = 1
GENOME = "data/genome.fa"

wf = Workflow("variants")
index = [f"{GENOME}.{kind}" for kind in ("amb", "ann", "bwt", "pac", "sa", "fai")]
wf.shell(f"bwa index {GENOME} && samtools faidx {GENOME}", name="index_genome", inputs=GENOME, outputs=index)

bams = []
for sample in SAMPLES:
    reads, mapped, bam = f"data/samples/{sample}.fastq", f"mapped/{sample}.bam", f"sorted/{sample}.bam"
    # A job is told its number of CPUs, so changing that does not change its command.
    line = f"bwa mem -t $OMP_NUM_THREADS {GENOME} {reads} | samtools view -b -o {mapped}"
    wf.shell(line, name=f"map_{sample}", inputs=[reads, *index], outputs=mapped, cpus=THREADS)
    wf.shell(f"samtools sort -o {bam} {mapped}", name=f"sort_{sample}", inputs=mapped, outputs=bam)
    wf.shell(f"samtools index {bam}", name=f"index_{sample}", inputs=bam, outputs=f"{bam}.bai")
    bams.append(bam)

line = (
    f"bcftools mpileup -f {GENOME} {' '.join(bams)} | bcftools call -mv -P {MUTATION_RATE} -o calls/all.vcf"
)
needs = [GENOME, *index, *bams, *(f"{bam}.bai" for bam in bams)]
wf.shell(line, name="call", inputs=needs, outputs="calls/all.vcf")

plot = [sys.executable, "scripts/plot_quals.py", "calls/all.vcf", "plots/quals.svg"]
wf.shell(plot, name="plot", inputs="calls/all.vcf", outputs="plots/quals.svg")

sys.exit(0 if wf.run().ok else 1)
