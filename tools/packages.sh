# shellcheck shell=bash
# Installs the Debian or Ubuntu packages that are missing. Sourced by ./dev.
#
# A requirement is PACKAGE, or PACKAGE:PROGRAM if that program will do, wherever it came from.

missing_packages() {
  local requirement
  for requirement; do
    if [[ $requirement == *:* ]]; then
      command -v "${requirement#*:}" >/dev/null || echo "${requirement%:*}"
    else
      dpkg-query --show --showformat='${db:Status-Status}\n' "$requirement" 2>/dev/null |
        grep -x installed >/dev/null || echo "$requirement"
    fi
  done
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

apt_get() {
  as_root env DEBIAN_FRONTEND=noninteractive apt-get --yes --quiet -o DPkg::Lock::Timeout=300 "$@"
}

# Fetches the package lists, once in a run. One broken source need not stop an installation from the others.
update_lists() {
  [[ ${lists_updated-} ]] || apt_get update || true
  lists_updated=1
}

can_install() {
  command -v apt-get >/dev/null && { ((EUID == 0)) || command -v sudo >/dev/null; }
}

is_offered() {
  LC_ALL=C apt-cache policy "$1" | grep 'Candidate: [0-9]' >/dev/null
}

require() {
  local missing
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]})) || return 0
  if can_install; then
    say "installing ${missing[*]}"
    update_lists
    apt_get install --no-install-recommends "${missing[@]}"
  elif command -v apt-get >/dev/null; then
    die "sudo is missing. As root, run: apt-get install ${missing[*]}"
  else
    say "this is not Debian or Ubuntu. If the build fails, install the equivalents of: ${missing[*]}"
  fi
}

# Like `require`, for packages that some releases lack.
require_if_offered() {
  local package offered=()
  can_install || return 0
  for package in $(missing_packages "$@"); do
    is_offered "$package" || update_lists
    if is_offered "$package"; then offered+=("$package"); else say "this release has no $package"; fi
  done
  require "${offered[@]}"
}
