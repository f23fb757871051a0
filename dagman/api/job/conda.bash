# Runs a program in a conda environment:
#
#     bash conda.bash ENVIRONMENT PROGRAM ARGUMENT...
#     bash conda.bash FILE --build-only
#
# ENVIRONMENT is a name, a folder (with a slash in it) or a YAML file. A file's environment is built on first use,
# in a folder named after its content, which all workflows of the user share.

environment=$1
shift

fail() {
    echo "dagman: $*" >&2
    exit 1
}

tool=
for each in "${MAMBA_EXE:-}" "${CONDA_EXE:-}" micromamba mamba conda; do
    tool=$(type -P -- "$each") && break
done
need_tool() {
    [ -n "$tool" ] || fail "$environment needs micromamba, mamba or conda, and none is on PATH on $HOSTNAME."
}

# A file, and then those that it names for pip. building/conda.py finds the same ones.
described() {
    local row named depth=${2:-0}
    local pattern='^[[:space:]]*(-[[:space:]]+)?["'\'']?(-[rc]|--requirement|--constraint)[[:space:]=]*(file:)?([^[:space:]"'\'']+)'
    cat -- "$1" || return
    while IFS= read -r row || [ -n "$row" ]; do
        [[ $row =~ $pattern ]] && named=${BASH_REMATCH[4]} || continue
        [[ $named == /* || $1 != */* ]] || named=${1%/*}/$named
        [[ ! -f $named || $depth -ge 8 ]] || described "$named" $((depth + 1)) || return
    done <"$1"
}

# The copy of the description is written last, and so marks an environment that is whole.
is_built() { printf %s "$description" | cmp -s - "$prefix.yml"; }

build() (
    mkdir -p -- "${prefix%/*}" && exec 9>"$prefix.lock" || exit
    python3 -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)' || fail "cannot lock $prefix.lock."
    is_built && exit
    rm -rf -- "$prefix"
    CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$tool" env create --prefix "$prefix" --file "$environment" >&2 ||
        fail "the environment of $environment could not be built. The lines above say why."
    printf %s "$description" >"$prefix.yml"
)

case $environment in
    *.[Yy][Mm][Ll] | *.[Yy][Aa][Mm][Ll])
        description=$(described "$environment" && echo .) && description=${description%.} || exit
        checksum=$(printf %s "$description" | cksum)
        prefix=${DAGMAN_CONDA_DIR:-$HOME/.cache/dagman/conda}/$(uname -m)-${checksum// /-}
        if [ "$1" = --build-only ]; then
            [ -z "$tool" ] || is_built || build # without a tool here, the hosts of the jobs may have one
            exit
        fi
        is_built || { need_tool && build; } || exit
        ;;
    */*)
        [ -d "$environment/conda-meta" ] || fail "$environment is not the folder of a conda environment on $HOSTNAME."
        prefix=$(cd -- "$environment" && pwd)
        ;;
    *)
        need_tool
        prefix=$environment
        ;;
esac

if [ -z "$tool" ]; then # an unpacked environment works without one
    export CONDA_PREFIX=$prefix PATH=$prefix/bin:$PATH
    for each in "$prefix"/etc/conda/activate.d/*.sh; do
        [ ! -f "$each" ] || . "$each"
    done
else
    # mamba 1 is conda with another solver, and leaves activation to the conda beside it.
    if [ "${tool##*/}" != micromamba ] && [ -x "${tool%/*}/conda" ]; then
        activation=$("${tool%/*}/conda" shell.posix activate "$prefix")
    else
        activation=$("$tool" shell activate --shell bash "$prefix")
    fi || fail "there is no conda environment $environment on $HOSTNAME. \"${tool##*/} env list\" shows those that are."
    eval "$activation"
fi
exec "$@"
