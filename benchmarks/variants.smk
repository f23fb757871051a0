# examples/python/variants/pipeline.py for Snakemake. benchmarks/reruns_beside_snakemake.py runs both.
import sys

SAMPLES = ["A", "B"]
MUTATION_RATE = 0.001
THREADS = 1
GENOME = "data/genome.fa"
INDEX = multiext(GENOME, ".amb", ".ann", ".bwt", ".pac", ".sa", ".fai")

rule all:
    input: "plots/quals.svg"

rule index_genome:
    input: GENOME
    output: INDEX
    shell: "bwa index {input} && samtools faidx {input}"

rule map:
    input: reads="data/samples/{sample}.fastq", index=INDEX
    output: "mapped/{sample}.bam"
    threads: THREADS
    shell: "bwa mem -t {threads} {GENOME} {input.reads} | samtools view -b -o {output}"

rule sort:
    input: "mapped/{sample}.bam"
    output: "sorted/{sample}.bam"
    shell: "samtools sort -o {output} {input}"

rule index:
    input: "sorted/{sample}.bam"
    output: "sorted/{sample}.bam.bai"
    shell: "samtools index {input}"

rule call:
    input:
        genome=GENOME,
        index=INDEX,
        bams=expand("sorted/{sample}.bam", sample=SAMPLES),
        bais=expand("sorted/{sample}.bam.bai", sample=SAMPLES),
    output: "calls/all.vcf"
    params: rate=MUTATION_RATE
    shell: "bcftools mpileup -f {input.genome} {input.bams} | bcftools call -mv -P {params.rate} -o {output}"

# The script is listed as an input, which is how Snakemake learns of one that a shell line runs.
rule plot:
    input: calls="calls/all.vcf", script="scripts/plot_quals.py"
    output: "plots/quals.svg"
    shell: "{sys.executable} {input.script} {input.calls} {output}"
