//! A file as a model reads it: text a part at a time, and anything else only described.

use serde::Serialize;

use super::text::{highest, length};

/// The fields of the reply.
#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum FileView {
    /// A part of a text.
    Text {
        /// The part.
        content: String,
        /// The length of the whole, unless this is all of it.
        #[serde(skip_serializing_if = "Option::is_none")]
        total_chars: Option<usize>,
        /// Where the rest starts, if there is more.
        #[serde(skip_serializing_if = "Option::is_none")]
        next_offset: Option<usize>,
    },
    /// A file that is not UTF-8 text.
    Binary {
        /// Always true.
        binary: bool,
        /// Its media type.
        r#type: String,
        /// Its bytes.
        size: usize,
        /// Why it is not shown, and what to do.
        notice: String,
    },
}

impl FileView {
    /// At most `limit` characters of a reply, from character `offset`. A negative one counts from the end.
    pub fn new(content: &[u8], media_type: &str, offset: isize, limit: usize) -> Self {
        let notice = match str::from_utf8(content) {
            _ if content.contains(&0) => {
                "this file is binary, or text in UTF-16, so it is not shown; open it from code"
                    .into()
            }
            Ok(text) => return Self::part(text, offset, limit),
            Err(error) => format!(
                "this file is not UTF-8 text (byte {} is not valid), so it is not shown; \
                 open it from code with its encoding, such as cp1252, or convert it with iconv",
                error.valid_up_to()
            ),
        };
        Self::Binary { binary: true, r#type: media_type.into(), size: content.len(), notice }
    }

    fn part(text: &str, offset: isize, limit: usize) -> Self {
        let total = text.chars().count();
        let start = usize::try_from(offset).unwrap_or_else(|_| total.saturating_add_signed(offset));
        let most = String::from_iter(text.chars().skip(start).take(limit));
        let first = |count| String::from_iter(most.chars().take(count));
        let content = first(highest(limit, |count| length(&first(count)) <= limit));
        let next_offset = Some(start + content.chars().count()).filter(|end| *end < total);
        Self::Text {
            content,
            total_chars: (start > 0 || next_offset.is_some()).then_some(total),
            next_offset,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_is_read_in_parts_from_either_end() {
        let view = |offset| {
            serde_json::json!(FileView::new("añb\ncd".as_bytes(), "", offset, 4)).to_string()
        };

        assert_eq!(view(0), r#"{"content":"añb","next_offset":3,"total_chars":6}"#);
        assert_eq!(view(3), r#"{"content":"\ncd","total_chars":6}"#);
        assert_eq!(view(-2), r#"{"content":"cd","total_chars":6}"#);
        assert_eq!(view(-99), view(0));
    }
}
