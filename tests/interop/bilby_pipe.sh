#!/bin/bash
# Run an unchanged `bilby_pipe --submit` on a tiny injection, with only the stand-ins for HTCondor's commands.
# It takes minutes and a large install, so CI leaves it out.
#
#     python3 -m venv /var/tmp/bilby && /var/tmp/bilby/bin/pip install bilby_pipe
#     tests/interop/bilby_pipe.sh /var/tmp/bilby [local|slurm]
set -euo pipefail
bilby=$(realpath "$1") backend=${2:-local} dag=$(command -v dag)
cd "$(mktemp -d)" && echo "Working in $PWD"

"$dag" stand-ins stand-ins >/dev/null
export PATH=$PWD/stand-ins:$bilby/bin:$(dirname "$(command -v sbatch || echo /bin/sbatch)"):/usr/bin:/bin
export DAGMAN_SETTINGS=$PWD/dagman.toml
cat >dagman.toml <<END
backend = "$backend"

[[rules]]  # bilby_pipe asks for up to 16 GB, whatever it is told
set = { request_memory = "1000", request_disk = "100M" }
END

cat >one.prior <<END
chirp_mass = bilby.gw.prior.UniformInComponentsChirpMass(name="chirp_mass", minimum=29.5, maximum=30.5)
END
printf '%s\n' "mass_ratio = 0.9" "luminosity_distance = 3000" "theta_jn = 0.4" "psi = 2.6" "phase = 1.3" "ra = 1.4" \
  "dec = -1.2" "geocent_time = 0" {a_1,a_2,tilt_1,tilt_2,phi_12,phi_jl}" = 0" >>one.prior

cat >tiny.ini <<END
label = tiny
outdir = out
accounting = ligo.dev.o4.cbc.pe.bilby
detectors = [H1]
duration = 4
sampling-frequency = 512
trigger-time = 0
gaussian-noise = True
injection = True
n-simulation = 1
generation-seed = 1
prior-file = one.prior
waveform-approximant = IMRPhenomD
distance-marginalization = False
phase-marginalization = False
time-marginalization = False
sampler = dynesty
sampler-kwargs = {nlive: 20, dlogz: 1, sample: unif, bound: single}
n-parallel = 2
plot-data = False
plot-trace = False
END

bilby_pipe tiny.ini --submit
"$dag" wait out/submit/dag_tiny.submit
tail -n 1 out/submit/dag_tiny.submit.dagman.out
python - out/final_result/*merge_result.* <<END
import sys, bilby
posterior = bilby.result.read_in_result(sys.argv[1]).posterior
assert len(posterior) and 29.5 <= posterior.chirp_mass.median() <= 30.5
print(sys.argv[1], "has", len(posterior), "samples")
END
