# shellcheck shell=bash
# Other firmware than the installed, and ID blocks and policies for it.
: "${folder:?}"

firmware=${NESTEDSGX%/*}/../lib/nestedsgx/svsm.igvm

# Another build: one letter of a message differs.
make_next_firmware() {
    LC_ALL=C sed 's/must be a decimal number/must be a decimal numbeR/' "$firmware" >"$folder/next.igvm" &&
        ! cmp -s "$firmware" "$folder/next.igvm"
}

# The same, with bit 19 in its guest policy. The checksum of the headers is a CRC-32, as gzip's is.
make_debug_firmware() {
    local file=$folder/debug.igvm start size
    perl -0777 -pe 's/(\x01\x01\0\0\x10\0\0\0\0\0)\x03/$1\x0b/ or die; substr($_, 20, 4) = "\0" x 4' \
        "$firmware" >"$file" || return
    read -r start size < <(od -An -tu4 -j8 -N8 "$file")
    head -c $((start + size)) "$file" | gzip | tail -c 8 |
        dd of="$file" bs=1 seek=20 count=4 conv=notrunc status=none
}

# sign_releases OLD NEW: makes 1.id and 2.id, and signed.policy, which names them by their key alone.
sign_releases() {
    local key svn=0 file
    [[ -e $folder/id.pem ]] || "$NESTEDSGX" policy keygen "$folder/id.pem" >/dev/null
    for file; do
        svn=$((svn + 1))
        key=$("$NESTEDSGX" measure "$file" --id-block "$folder/$svn.id" --key "$folder/id.pem" --guest-svn $svn |
            awk '$1 == "id-key" { print $2 }')
    done
    sign_policy signed owner '[[signed-firmware]]' "id-key = \"$key\"" 'min-guest-svn = 1'
}

# launch_release NUMBER: prints the options for that machine to run that release.
launch_release() {
    echo --policy "$folder/signed.policy" --id-block "$folder/$1.id"
}
