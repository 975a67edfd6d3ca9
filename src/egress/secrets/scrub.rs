//! Turns a secret's value back into its placeholder, in bytes that come in any pieces.

use std::collections::BTreeSet;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use bytes::Bytes;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use regex_automata::meta::Regex;
use regex_automata::util::syntax;

/// A shorter form, or one in another case, would be found in text that has nothing to do with the value.
const MIN_FORM_BYTES: usize = 8;
/// Of one byte in any escape, as in `&amp;#x002F;`.
const MAX_ESCAPE_BYTES: usize = 12;

/// One way in which a value can be written.
struct Form {
    expression: String,
    max_bytes: usize,
}

fn literally(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!(r"\x{byte:02x}")).collect()
}

impl Form {
    fn exact(bytes: &[u8]) -> Self {
        Self { expression: literally(bytes), max_bytes: bytes.len() }
    }

    /// `text`, where each sign may be escaped as for a URL, JSON or HTML. Libraries differ in which signs they escape, and how.
    fn escaped(text: &str) -> Self {
        let of_sign = |sign: char| {
            let (bytes, code) = (sign.to_string().into_bytes(), u32::from(sign));
            let percent =
                percent_encode(&bytes, NON_ALPHANUMERIC).to_string().replace('%', "%(?:25)?");
            let html = format!("&(?:amp;)?(?:#0{{0,2}}{code}|#x0{{0,2}}{code:x}|[a-z]{{2,6}});");
            let (plus, itself) = (if sign == ' ' { r"|\+" } else { "" }, literally(&bytes));
            format!(
                r"(?i:{percent}|{html}|\\{{1,2}}(?:u{code:04x}|x{code:02x}){plus}|\\{{0,3}}{itself})"
            )
        };
        let is_plain = char::is_ascii_alphanumeric;
        let each = text.chars().map(|one| if is_plain(&one) { one.into() } else { of_sign(one) });
        let signs = text.bytes().filter(|byte| !byte.is_ascii_alphanumeric()).count();
        Self { expression: each.collect(), max_bytes: text.len() + signs * MAX_ESCAPE_BYTES }
    }

    fn in_any_case(self) -> Self {
        Self { expression: format!("(?i:{})", self.expression), ..self }
    }

    /// The ways in which a server commonly writes `value` back.
    fn all_of(value: &[u8]) -> Vec<Self> {
        let text = Self::escaped(&String::from_utf8_lossy(value));
        let is_long = value.len() >= MIN_FORM_BYTES;
        let mut forms = vec![if is_long { text.in_any_case() } else { text }, Self::exact(value)];
        if is_long {
            let utf_16 = Vec::from_iter(value.iter().flat_map(|byte| [0, *byte]).skip(1));
            forms.extend([Self::escaped(&hex::encode(value)).in_any_case(), Self::exact(&utf_16)]);
        }
        // Within longer base64 it starts at one of three places, and shares a character with what is on either side.
        for (before, shared) in [(0, 0), (1, 2), (2, 3)] {
            let padded = [&vec![0; before], value].concat();
            let mut encoded =
                Vec::from([STANDARD_NO_PAD, URL_SAFE_NO_PAD].map(|engine| engine.encode(&padded)));
            encoded.dedup();
            let own = encoded.iter().filter_map(|text| text.get(shared..padded.len() * 4 / 3));
            forms.extend(own.filter(|text| text.len() >= MIN_FORM_BYTES).map(Self::escaped));
        }
        forms
    }
}

/// What is looked for, and what takes the place of each.
pub(super) struct Patterns {
    finder: Regex,
    replacements: Vec<Bytes>,
    max_bytes: usize,
    /// The bytes beside ASCII's visible ones that a pattern can have.
    unusual: Vec<u8>,
}

/// Pairs of a value and its placeholder, and pairs of a Basic login as it was sent and as the client wrote it.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Wanted {
    pub values: Vec<(Bytes, Bytes)>,
    pub logins: Vec<(Bytes, Bytes)>,
}

impl Patterns {
    /// `None` if they are too long.
    pub fn new(wanted: &Wanted) -> Option<Self> {
        let mut values = wanted.values.clone();
        // Of two that start at one place, the first is taken.
        values.sort_by_key(|(value, _)| std::cmp::Reverse(value.len()));
        let logins =
            wanted.logins.iter().map(|(sent, written)| (Form::exact(sent), written.clone()));
        let forms = values.iter().flat_map(|(value, placeholder)| {
            Form::all_of(value).into_iter().map(|form| (form, placeholder.clone()))
        });
        let (forms, replacements): (Vec<_>, _) = logins.chain(forms).unzip();
        let bytes = values.iter().flat_map(|(value, _)| value.iter().copied()).chain([0]);
        let unusual = BTreeSet::from_iter(bytes.filter(|byte| !byte.is_ascii_graphic()));
        let finder = Regex::builder()
            .configure(Regex::config().utf8_empty(false))
            .syntax(syntax::Config::new().unicode(false).utf8(false))
            .build_many(&Vec::from_iter(forms.iter().map(|form| &form.expression)))
            .ok()?;
        let max_bytes = forms.iter().map(|form| form.max_bytes).max().unwrap_or(0);
        Some(Self { finder, replacements, max_bytes, unusual: Vec::from_iter(unusual) })
    }

    pub fn is_in(&self, text: &[u8]) -> bool {
        self.finder.is_match(text)
    }

    pub fn scrub(&self, text: &[u8]) -> Vec<u8> {
        self.scrub_up_to(text, text.len()).0
    }

    /// Scrubs `text` as far as `end`, or to the end of a value that begins before that. Also gives how far that is.
    fn scrub_up_to(&self, text: &[u8], end: usize) -> (Vec<u8>, usize) {
        let (mut clean, mut done) = (Vec::with_capacity(text.len()), 0);
        for found in self.finder.find_iter(text).take_while(|found| found.start() < end) {
            clean.extend(text.get(done..found.start()).unwrap_or_default());
            clean.extend(self.replacements.get(found.pattern().as_usize()).into_iter().flatten());
            done = found.end();
        }
        clean.extend(text.get(done..end).unwrap_or_default());
        (clean, done.max(end))
    }

    /// How many of the last bytes of `text` could begin a pattern.
    ///
    /// It does not compare them with the patterns. A client sees what is held back, and could so guess a value byte by byte.
    fn unfinished(&self, text: &[u8]) -> usize {
        let may_be_part = |byte: &&u8| byte.is_ascii_graphic() || self.unusual.contains(byte);
        text.iter().rev().take(self.max_bytes.saturating_sub(1)).take_while(may_be_part).count()
    }
}

/// Scrubs one stream. What ends with a line or a word passes at once, so events are not delayed.
pub(super) struct Scrubber {
    patterns: Arc<Patterns>,
    held: Vec<u8>,
}

impl Scrubber {
    pub fn new(patterns: Arc<Patterns>) -> Self {
        Self { patterns, held: Vec::new() }
    }

    /// Takes the next `piece`, and gives what is now known to be clean.
    pub fn feed(&mut self, piece: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(piece);
        let settled = self.held.len() - self.patterns.unfinished(&self.held);
        let (clean, done) = self.patterns.scrub_up_to(&self.held, settled);
        self.held.drain(..done);
        clean
    }

    /// The rest, once the stream has ended.
    pub fn finish(&self) -> Vec<u8> {
        self.patterns.scrub(&self.held)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use base64::engine::general_purpose::STANDARD;
    use proptest::prelude::*;

    use super::*;

    pub fn patterns(value: &str) -> Arc<Patterns> {
        let values = vec![(Bytes::from(value.to_owned()), Bytes::from("<placeholder>"))];
        Arc::new(Patterns::new(&Wanted { values, ..Wanted::default() }).unwrap())
    }

    #[test]
    fn a_value_is_found_as_servers_write_it_back() {
        let patterns = patterns("Sk/live+9&x=Tq");
        for written in [
            r"Sk\/live+9&x=Tq",
            r"Sk\\\/live\u002B9\u0026x\u003dTq",
            "sk/live+9&x=tq",
            "Sk%2Flive%2b9%26x%3DTq",
            "Sk%252Flive%252B9%2526x%253DTq",
            "Sk&#x2F;live&#43;9&amp;x&equals;Tq",
            "536B2F6C6976652B3926783D5471",
            "S\0k\0/\0l\0i\0v\0e\0+\x009\0&\0x\0=\0T\0q",
        ] {
            assert_eq!(patterns.scrub(format!("({written})").as_bytes()), b"(<placeholder>)");
        }
    }

    #[test]
    fn what_is_held_back_tells_nothing_of_a_guess_and_a_whole_line_is_not_held() {
        let passed = |text: &str| Scrubber::new(patterns("sk-live-12345")).feed(text.as_bytes());

        assert_eq!(passed("data: sk-live-1"), passed("data: sk-live-9"));
        assert_eq!(passed("data: sk-live-1\n\n"), b"data: sk-live-1\n\n");
    }

    proptest! {
        #[test]
        fn any_division_into_pieces_gives_what_the_whole_would(
            value in "[ab /]{0,6}[ab/]", text in "([ab /\n]|%2f|&#47;|%20){0,60}", size in 1usize..20,
        ) {
            let patterns = patterns(&value);
            let mut scrubber = Scrubber::new(Arc::clone(&patterns));

            let mut clean = Vec::from_iter(text.as_bytes().chunks(size).flat_map(|piece| scrubber.feed(piece)));
            clean.extend(scrubber.finish());

            prop_assert_eq!(clean, patterns.scrub(text.as_bytes()));
        }

        #[test]
        fn a_value_is_found_at_any_place_within_base64(
            value in "[!-~]{10,40}", before in "[ -~]{0,7}", after in "[ -~]{0,7}",
        ) {
            let encoded = STANDARD.encode(format!("{before}{value}{after}"));

            prop_assert!(patterns(&value).is_in(encoded.as_bytes()));
        }
    }
}
