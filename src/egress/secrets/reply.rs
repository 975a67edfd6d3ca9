//! Scrubs the reply of a host that has a secret: its head at once, and its body as that comes.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use flate2::Compression;
use flate2::write::{GzEncoder, MultiGzDecoder, ZlibDecoder, ZlibEncoder};
use http_body_util::{BodyExt, StreamBody};
use hyper::Response;
use hyper::body::{Body as _, Frame};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};

use super::scrub::{Patterns, Scrubber};
use crate::egress::failure::Failure;
use crate::egress::http::Body;

/// The request asks for no coding, and a server may use one all the same.
enum Decoder {
    Identity,
    Gzip(MultiGzDecoder<Vec<u8>>),
    Deflate(ZlibDecoder<Vec<u8>>),
}

impl Decoder {
    fn of(headers: &HeaderMap) -> Result<Self, Failure> {
        let names = [header::CONTENT_ENCODING, header::TRANSFER_ENCODING];
        let values = names.iter().flat_map(|name| headers.get_all(name));
        let codings = values.flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
        let mut codings = Vec::from_iter(codings.map(|one| one.trim_ascii().to_ascii_lowercase()));
        codings.retain(|coding| !matches!(coding.as_slice(), b"" | b"identity" | b"chunked"));
        match Vec::from_iter(codings.iter().map(Vec::as_slice)).as_slice() {
            [] => Ok(Self::Identity),
            [b"gzip" | b"x-gzip"] => Ok(Self::Gzip(MultiGzDecoder::new(Vec::new()))),
            [b"deflate"] => Ok(Self::Deflate(ZlibDecoder::new(Vec::new()))),
            _ => Err(Failure::Unreachable(
                "its reply has a coding that was not asked for, and in which the proxy cannot look for a secret".into(),
            )),
        }
    }

    /// Decodes the start of `input`. One write fills one small buffer, however far the input would expand.
    fn step(&mut self, input: &mut Bytes) -> io::Result<Bytes> {
        let write = |decoder: &mut dyn Write, input: &mut Bytes| match decoder.write(input)? {
            0 => Err(io::ErrorKind::InvalidData.into()),
            taken => decoder.flush().map(|()| input.advance(taken)),
        };
        Ok(match self {
            Self::Identity => std::mem::take(input),
            Self::Gzip(gzip) => write(gzip, input).map(|()| std::mem::take(gzip.get_mut()))?.into(),
            Self::Deflate(zlib) => {
                write(zlib, input).map(|()| std::mem::take(zlib.get_mut()))?.into()
            }
        })
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Identity => Ok(Vec::new()),
            Self::Gzip(gzip) => gzip.finish(),
            Self::Deflate(zlib) => zlib.finish(),
        }
    }
}

/// A content coding is part of the file, as with a `.gz` in an object store, so it is put back.
enum Encoder {
    Identity,
    Gzip(GzEncoder<Vec<u8>>),
    Deflate(ZlibEncoder<Vec<u8>>),
}

impl Encoder {
    fn of(headers: &HeaderMap, decoder: &Decoder) -> Self {
        let mut codings = headers.get_all(header::CONTENT_ENCODING).iter();
        match decoder {
            _ if codings.all(|value| value.is_empty() || value == "identity") => Self::Identity,
            Decoder::Identity => Self::Identity,
            Decoder::Gzip(_) => Self::Gzip(GzEncoder::new(Vec::new(), Compression::fast())),
            Decoder::Deflate(_) => Self::Deflate(ZlibEncoder::new(Vec::new(), Compression::fast())),
        }
    }

    /// All of `clean` can be decoded from what it gives, so events still stream.
    fn step(&mut self, clean: Vec<u8>) -> io::Result<Vec<u8>> {
        let write =
            |encoder: &mut dyn Write| encoder.write_all(&clean).and_then(|()| encoder.flush());
        match self {
            Self::Identity => Ok(clean),
            Self::Gzip(gzip) => write(gzip).map(|()| std::mem::take(gzip.get_mut())),
            Self::Deflate(zlib) => write(zlib).map(|()| std::mem::take(zlib.get_mut())),
        }
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Identity => Ok(Vec::new()),
            Self::Gzip(gzip) => gzip.finish(),
            Self::Deflate(zlib) => zlib.finish(),
        }
    }
}

struct Reading {
    body: Body,
    unread: Bytes,
    decoder: Decoder,
    scrubber: Scrubber,
    encoder: Encoder,
}

impl Reading {
    /// The next clean bytes, and itself unless those are the last. Trailers are dropped.
    async fn next(mut self) -> io::Result<(Vec<u8>, Option<Self>)> {
        loop {
            if !self.unread.is_empty() {
                let clean = self.scrubber.feed(&self.decoder.step(&mut self.unread)?);
                if !clean.is_empty() {
                    return Ok((self.encoder.step(clean)?, Some(self)));
                }
            } else if let Some(frame) = self.body.frame().await {
                self.unread = frame?.into_data().unwrap_or_default();
            } else {
                let clean = self.scrubber.feed(&self.decoder.finish()?);
                let last = self.encoder.step([clean, self.scrubber.finish()].concat())?;
                return Ok(([last, self.encoder.finish()?].concat(), None));
            }
        }
    }
}

/// `response` with no secret in it. Its length may change, so a body is sent on in chunks.
pub(super) fn scrubbed(
    response: Response<Body>,
    patterns: Arc<Patterns>,
) -> Result<Response<Body>, Failure> {
    let (mut head, body) = response.into_parts();
    if head.extensions.get::<ReasonPhrase>().is_some_and(|phrase| patterns.is_in(phrase.as_bytes()))
    {
        head.extensions.remove::<ReasonPhrase>();
    }
    // The client gets a name as the server spelled it, and here it is in lower case.
    let names = head.headers.keys().filter(|name| patterns.is_in(name.as_str().as_bytes()));
    for name in Vec::from_iter(names.cloned()).into_iter().chain([header::ACCEPT_RANGES]) {
        head.headers.remove(name);
    }
    for value in head.headers.values_mut().filter(|value| patterns.is_in(value.as_bytes())) {
        *value = HeaderValue::try_from(patterns.scrub(value.as_bytes()))
            .unwrap_or(HeaderValue::from_static(""));
    }
    if body.is_end_stream() {
        return Ok(Response::from_parts(head, body));
    }
    let decoder = Decoder::of(&head.headers)?;
    let encoder = Encoder::of(&head.headers, &decoder);
    for name in [header::CONTENT_LENGTH, header::TRANSFER_ENCODING] {
        head.headers.remove(name);
    }
    let reading =
        Reading { body, unread: Bytes::new(), decoder, scrubber: Scrubber::new(patterns), encoder };
    let frames = futures_util::stream::try_unfold(Some(reading), async |reading| {
        let Some(reading) = reading else { return Ok(None) };
        let (clean, rest) = reading.next().await?;
        Ok(Some((Frame::data(clean.into()), rest)))
    });
    Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use futures_util::{FutureExt, TryStreamExt, stream};
    use proptest::prelude::*;

    use super::super::scrub::tests::patterns;
    use super::*;

    const VALUE: &str = "sk-live-0123456789";

    fn encoded(coding: &str, text: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        match coding {
            "gzip" => GzEncoder::new(&mut bytes, Compression::fast()).write_all(text).unwrap(),
            "deflate" => ZlibEncoder::new(&mut bytes, Compression::fast()).write_all(text).unwrap(),
            _ => bytes.extend(text),
        }
        bytes
    }

    fn decoded(coding: &str, pieces: &[Bytes]) -> Vec<u8> {
        let (bytes, mut text) = (pieces.concat(), Vec::new());
        match coding {
            "gzip" => flate2::read::GzDecoder::new(&bytes[..]).read_to_end(&mut text).unwrap(),
            "deflate" => flate2::read::ZlibDecoder::new(&bytes[..]).read_to_end(&mut text).unwrap(),
            _ => return bytes,
        };
        text
    }

    /// The pieces that a client gets of `bytes`, which come `size` at a time.
    fn received(coding: &str, bytes: &[u8], size: usize) -> Option<Vec<Bytes>> {
        let frames = bytes.chunks(size).map(|piece| Ok(Frame::data(Bytes::copy_from_slice(piece))));
        let body = StreamBody::new(stream::iter(Vec::from_iter(frames))).boxed_unsync();
        let response = Response::builder().header("content-encoding", coding).body(body).unwrap();
        let body = scrubbed(response, patterns(VALUE)).ok()?.into_body();
        body.into_data_stream().try_collect().now_or_never().unwrap().ok()
    }

    #[test]
    fn a_body_that_cannot_be_read_to_its_end_is_not_passed_on_as_whole() {
        let whole = encoded("gzip", VALUE.as_bytes());

        assert_eq!(received("br", &whole, 9), None);
        assert_eq!(received("gzip, gzip", &whole, 9), None);
        assert_eq!(received("gzip", whole.split_last().unwrap().1, 9), None);
    }

    #[test]
    fn a_body_that_expands_a_thousand_times_passes_in_small_pieces() {
        let pieces = received("gzip", &encoded("gzip", &vec![0; 8 << 20]), 1 << 20).unwrap();

        assert_eq!(decoded("gzip", &pieces).len(), 8 << 20);
        assert!(pieces.len() >= 64);
    }

    proptest! {
        #[test]
        fn a_value_is_replaced_in_any_coding_and_any_pieces_and_the_rest_is_kept(
            around in proptest::collection::vec("[ -~\n]{0,40}", 1..5),
            coding in "identity|gzip|deflate",
            size in 1usize..50,
        ) {
            let pieces = received(&coding, &encoded(&coding, around.join(VALUE).as_bytes()), size);

            prop_assert_eq!(decoded(&coding, &pieces.unwrap()), around.join("<placeholder>").into_bytes());
        }
    }
}
