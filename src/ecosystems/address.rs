//! What of an index's address may be told to a sandbox.

use url::Url;

/// Whether `url` means another machine to a sandbox than to the worker.
pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(url::Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        _ => url.host_str().is_none_or(|name| name == "localhost"),
    }
}

/// Whether a part of the path of `url` may be a token, as some hosted indexes have in place of a login.
pub fn may_hold_a_token(url: &Url) -> bool {
    let is_random = |part: &str| {
        let has = |kind: fn(&u8) -> bool| part.bytes().any(|byte| kind(&byte));
        let kinds = [u8::is_ascii_digit, u8::is_ascii_lowercase, u8::is_ascii_uppercase];
        part.len() >= 12 && kinds.into_iter().filter(|kind| has(*kind)).count() > 1
    };
    url.path().split('/').any(is_random)
}
