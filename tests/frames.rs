//! The decoder of the runner's frames, whose input is the sandbox's to choose.
#![cfg(test)]

mod common;

use ak_sandbox::exec::Stream;
use ak_sandbox::runner::frame::{Decoder, MAX_CHUNK_BYTES, Progress, Response, Traffic};
use proptest::prelude::*;

fn frame(kind: u8, id: u32, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &id.to_be_bytes(), &(body.len() as u32).to_be_bytes(), body].concat()
}

/// The reports in `bytes` when they arrive `chunk` at a time, and whether they end in an error.
fn decode(bytes: &[u8], chunk: usize) -> (Vec<Response>, bool) {
    let mut decoder = Decoder::default();
    let mut reports = Vec::new();
    for bytes in bytes.chunks(chunk) {
        decoder.feed(bytes);
        loop {
            match decoder.next_response() {
                Ok(Some(report)) => reports.push(report),
                Ok(None) => break,
                Err(_) => return (reports, true),
            }
        }
    }
    (reports, false)
}

fn valid_frame() -> impl Strategy<Value = (Vec<u8>, Response)> {
    prop_oneof![
        Just((frame(b'P', 0, b""), Response::Pong)),
        any::<(u32, i32)>().prop_map(|(id, code)| (
            frame(b'X', id, &code.to_be_bytes()),
            Response::Command(id, Progress::Exit(code))
        )),
        any::<(u32, u32, Vec<u8>)>().prop_flat_map(|(id, count, bytes)| {
            let kinds = [
                (b'A', Vec::new(), Traffic::Opened),
                (b'D', bytes.clone(), Traffic::Data(bytes.into())),
                (b'W', count.to_be_bytes().to_vec(), Traffic::Delivered(count)),
                (b'F', Vec::new(), Traffic::Finished),
                (b'C', Vec::new(), Traffic::Closed),
            ];
            prop::sample::select(Vec::from(kinds.map(|(kind, rest, traffic)| {
                (frame(kind, id, &rest), Response::Connection(id, traffic))
            })))
        }),
        any::<Vec<u8>>().prop_map(|body| (
            frame(b'E', 1, &body),
            Response::Command(1, Progress::Output(Stream::Stderr, body.into()))
        )),
    ]
}

proptest! {
    #![proptest_config(common::seeded(2048))]

    #[test]
    fn frames_survive_any_split(frames in prop::collection::vec(valid_frame(), 0..8), chunk in 1usize..40) {
        let (bytes, reports): (Vec<_>, Vec<_>) = frames.into_iter().unzip();
        prop_assert_eq!(decode(&bytes.concat(), chunk), (reports, false));
    }

    #[test]
    fn any_bytes_decode_the_same_however_they_are_split(
        frames in prop::collection::vec((b'A'..=b'Z', prop::collection::vec(any::<u8>(), 0..9)), 0..6),
        noise: Vec<u8>,
        chunk in 1usize..9,
    ) {
        let bytes: Vec<_> = frames.iter().flat_map(|(kind, body)| frame(*kind, 1, body)).chain(noise).collect();
        prop_assert_eq!(decode(&bytes, chunk), decode(&bytes, usize::MAX));
    }

    #[test]
    fn a_long_frame_is_refused_by_its_header(kind: u8, length in MAX_CHUNK_BYTES as u32 + 1..) {
        prop_assert!(decode(&[&[kind, 0, 0, 0, 0][..], &length.to_be_bytes()].concat(), 5).1);
    }
}
