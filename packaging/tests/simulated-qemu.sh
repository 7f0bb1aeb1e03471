#!/bin/bash
# Stands in for COCONUT's QEMU under `nestedsgx launch --qemu`. It gives the SEV-SNP options to the
# simulator, and all others to Debian's QEMU as they are.
set -euo pipefail

case "$*" in
'-object help' | -help) echo sev-snp-guest igvm-cfg device-plane && exit ;;
esac
kept=()
while (($#)); do
    case "$1 ${2-}" in
    '-accel kvm') kept+=(-accel 'tcg,thread=single') ;;
    '-machine q35,'*) kept+=(-machine 'q35,memory-backend=ram') ;;
    '-cpu '*) kept+=(-cpu 'max,phys-bits=48,la57=off') ;;
    '-object igvm-cfg,'*) kept+=(-initrd "${2#*,file=}") ;;
    '-object sev-snp-guest,'*',host-data='*)
        owner=$(base64 -d <<<"${2#*,host-data=}" | od -An -v -tx1 | tr -d ' \n')
        kept+=(-fw_cfg "opt/snp-sim/host-data,string=$owner")
        ;;
    '-object sev-snp-guest,'*) ;;
    *) kept+=("$1") && shift && continue ;;
    esac
    shift 2
done
exec qemu-system-x86_64 "${kept[@]}" -kernel "${NESTEDSGX%/*}/../lib/nestedsgx/snp-sim" \
    -fw_cfg "opt/snp-sim/chip,string=$(printf %032d 0)" -debugcon file:/dev/stderr \
    -device isa-debug-exit,iobase=0xf4,iosize=4
