//! Turns a secret's value back into its placeholder, in bytes that come in any pieces.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, AhoCorasickKind, BuildError, MatchKind};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use bytes::Bytes;
use indexmap::IndexMap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

/// A shorter form would be found in text that has nothing to do with the value.
const MIN_FORM_BYTES: usize = 8;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The ways in which a server commonly writes `value` back, beside as it is.
fn forms_of(value: &[u8]) -> Vec<Vec<u8>> {
    const IN_A_PATH: &AsciiSet = &RESERVED.remove(b'/');
    let text = String::from_utf8_lossy(value);
    let json = text.replace('\\', "\\\\").replace('"', "\\\"");
    let html = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let in_a_url = percent_encode(value, RESERVED).to_string();
    let mut forms = vec![
        text.to_lowercase(),
        text.to_uppercase(),
        json.replace('/', "\\/"),
        json.replace('&', "\\u0026").replace('<', "\\u003c").replace('>', "\\u003e"),
        json.replace('+', "\\u002B"),
        json.replace('=', "\\u003d"),
        json,
        html.replace('"', "&quot;").replace('\'', "&#x27;"),
        html.replace('"', "&#34;").replace('\'', "&#39;"),
        html,
        in_a_url.replace("%20", "+"),
        in_a_url,
        percent_encode(value, IN_A_PATH).to_string(),
        hex::encode(value),
        hex::encode_upper(value),
    ];
    // Within longer base64 it starts at one of three places, and shares a character with what is on either side.
    for (before, shared) in [(0, 0), (1, 2), (2, 3)] {
        let padded = [&vec![0; before], value].concat();
        for engine in [STANDARD_NO_PAD, URL_SAFE_NO_PAD] {
            let own = shared..padded.len() * 4 / 3;
            forms.extend(engine.encode(&padded).get(own).map(String::from));
        }
    }
    forms.into_iter().filter(|form| form.len() >= MIN_FORM_BYTES).map(Vec::from).collect()
}

/// What is looked for, and what takes the place of each.
pub(super) struct Patterns {
    finder: AhoCorasick,
    replacements: Vec<Bytes>,
    /// The bytes beside ASCII's visible ones that any pattern has.
    unusual: Vec<u8>,
}

/// Pairs of a value and its placeholder, and pairs of a Basic login as it was sent and as the client wrote it.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Wanted {
    pub values: Vec<(Bytes, Bytes)>,
    pub logins: Vec<(Bytes, Bytes)>,
}

impl Patterns {
    pub fn new(wanted: &Wanted) -> Result<Self, BuildError> {
        let exact = wanted.logins.iter().chain(&wanted.values);
        let mut all = IndexMap::<_, _>::from_iter(exact.map(|(from, to)| (from.to_vec(), to)));
        for (value, placeholder) in &wanted.values {
            for form in forms_of(value) {
                all.entry(form).or_insert(placeholder);
            }
        }
        let mut unusual =
            Vec::from_iter(all.keys().flatten().copied().filter(|byte| !byte.is_ascii_graphic()));
        unusual.sort_unstable();
        unusual.dedup();
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            // The default takes a long time to build for a long token.
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(all.keys())?;
        Ok(Self { finder, replacements: all.into_values().cloned().collect(), unusual })
    }

    pub fn is_in(&self, text: &[u8]) -> bool {
        self.finder.is_match(text)
    }

    pub fn scrub(&self, text: &[u8]) -> Vec<u8> {
        self.finder.replace_all_bytes(text, &self.replacements)
    }

    /// How many of the last bytes of `text` could begin a pattern.
    ///
    /// It does not compare them with the patterns. A client sees what is held back, and could so guess a value byte by byte.
    fn unfinished(&self, text: &[u8]) -> usize {
        let may_be_part = |byte: &&u8| byte.is_ascii_graphic() || self.unusual.contains(byte);
        let most = self.finder.max_pattern_len().saturating_sub(1);
        text.iter().rev().take(most).take_while(may_be_part).count()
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
        let Self { patterns, held } = self;
        let settled = held.len() - patterns.unfinished(held);
        let (mut clean, mut done) = (Vec::with_capacity(held.len()), 0);
        for found in patterns.finder.find_iter(&*held).take_while(|found| found.start() < settled) {
            clean.extend(held.get(done..found.start()).unwrap_or_default());
            clean.extend(
                patterns.replacements.get(found.pattern().as_usize()).into_iter().flatten(),
            );
            done = found.end();
        }
        clean.extend(held.get(done..settled).unwrap_or_default());
        held.drain(..done.max(settled));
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
        for written in
            ["Sk\\/live+9&x=Tq", "Sk%2Flive%2B9%26x%3DTq", "Sk/live+9&amp;x=Tq", "sk/live+9&x=tq"]
        {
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
            value in "[ab ]{0,6}[ab]", text in "[ab \n]{0,60}", size in 1usize..20,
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
