//! Finds a placeholder in a request's header, and puts a value in its place.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use bytes::Bytes;
use memchr::memmem;

/// A header's value, with the login of Basic auth decoded.
pub(super) struct Header<'a> {
    /// What comes before such a login, and the login as it was written.
    basic: Option<(&'a [u8], &'a [u8])>,
    text: Vec<u8>,
}

impl<'a> Header<'a> {
    pub fn new(value: &'a [u8]) -> Self {
        let decode = || {
            let (scheme, login) = value.split_at_checked(b"basic ".len())?;
            let login = scheme.eq_ignore_ascii_case(b"basic ").then(|| login.trim_ascii())?;
            let text = STANDARD.decode(login).or_else(|_| STANDARD_NO_PAD.decode(login)).ok()?;
            Some(Self { basic: Some((scheme, login)), text })
        };
        decode().unwrap_or_else(|| Self { basic: None, text: value.to_vec() })
    }

    pub fn has(&self, placeholder: &str) -> bool {
        memmem::find(&self.text, placeholder.as_bytes()).is_some()
    }

    /// Changes the first `placeholder` only, so that a request cannot grow by many times a value's length.
    pub fn swap(&mut self, placeholder: &str, value: &[u8]) {
        if let Some(start) = memmem::find(&self.text, placeholder.as_bytes()) {
            self.text.splice(start..start + placeholder.len(), value.iter().copied());
        }
    }

    /// Its new value. For Basic auth, also the new login and the one that the client wrote.
    pub fn finish(self) -> (Vec<u8>, Option<(Bytes, Bytes)>) {
        let Some((scheme, written)) = self.basic else { return (self.text, None) };
        let login = Bytes::from(STANDARD.encode(self.text));
        ([scheme, &login].concat(), Some((login, Bytes::copy_from_slice(written))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn swapped(value: &str) -> String {
        let mut header = Header::new(value.as_bytes());
        header.swap("HOLD", b"key");
        String::from_utf8(header.finish().0).unwrap()
    }

    #[test]
    fn a_placeholder_is_found_as_it_is_and_within_a_basic_login() {
        let basic = |login: &str| format!("basic {}", STANDARD.encode(login));

        assert_eq!(swapped("Bearer HOLD"), "Bearer key");
        assert_eq!(swapped(&basic("me:HOLD")), basic("me:key"));
        assert_eq!(swapped(basic("HOLD:").trim_end_matches('=')), basic("key:"));
        assert_eq!(swapped("Basic HOLD-"), "Basic key-");
    }
}
