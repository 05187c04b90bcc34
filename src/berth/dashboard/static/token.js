// The token is kept in localStorage, which only pages from this host and port can read.

const KEY = "berth-token";

// Takes the token out of the address, which is then safe to paste anywhere.
export function takeToken(wasAccepted) {
  const address = new URL(location.href);
  if (!address.searchParams.has("token")) return;
  if (wasAccepted) localStorage.setItem(KEY, address.searchParams.get("token"));
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

export function authorization() {
  return `Bearer ${localStorage.getItem(KEY)}`;
}
