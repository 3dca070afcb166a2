# Real text from Debian's dictionaries. Sourced by bash.

# print_dictionary NAME: the text of the package dict-NAME. Installing that would bring a dictionary server, so it is
# only unpacked. If apt has no lists of packages yet, they are fetched into a scratch folder, which needs no root.
print_dictionary() (
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch" || return
    local apt=(apt-get -o Acquire::Retries=0 -o Acquire::http::Timeout=15 -o APT::Sandbox::User="$(id -un)")
    if ! "${apt[@]}" download "dict-$1" >&2; then
        mkdir -p lists/partial cache
        apt+=(-o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD/cache")
        timeout 60 "${apt[@]}" update >&2
        "${apt[@]}" download "dict-$1" >&2 || return
    fi
    dpkg-deb --extract "dict-$1"_*.deb . && gzip --decompress <"usr/share/dictd/$1.dict.dz"
)

# Text that is indented and wrapped for a terminal would spend a model's steps on spaces.
unwrap_paragraphs() {
    LC_ALL=C awk 'BEGIN { RS = "" } { gsub(/[{}]/, ""); gsub(/[ \t\n]+/, " "); sub(/^ /, ""); print }'
}
