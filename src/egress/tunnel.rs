//! Copies a tunnel's bytes both ways, once its TLS has been seen to be meant for the right host.

use std::io;
use std::pin::pin;

use futures_util::future::{Either, select};
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::http::HTTPS_PORT;
use super::record::Record;
use crate::exec::Connection;
use crate::policy::egress::{Endpoint, Host, Refusal};

const BUFFER_BYTES: usize = 64 * 1024;
const MAX_HELLO_BYTES: usize = 32 * 1024;
/// TLS's fatal alert `access_denied`.
const ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

/// With an `endpoint`, none of the client's bytes are sent until they have been checked.
pub(super) async fn splice(
    client: Connection,
    server: Connection,
    endpoint: Option<&Endpoint>,
    record: &Record,
) -> io::Result<()> {
    let ((mut from_client, mut to_client), (from_server, mut to_server)) =
        (tokio::io::split(client), tokio::io::split(server));
    let up = async {
        // Where any host is permitted, there is no other that a client could have meant.
        let opening = match endpoint.filter(|_| !record.proxy.rules.permits_internet) {
            Some(endpoint) => read_opening(&mut from_client, endpoint).await?,
            None => Vec::new(),
        };
        // A server that has stopped reading may still be answering.
        let _ = copy(opening.as_slice().chain(from_client), &mut to_server).await;
        Ok::<_, Refusal>(())
    };
    // It starts at once, since in some protocols the server speaks first.
    let down = copy(from_server, &mut to_client);
    let refusal = match select(pin!(up), pin!(down)).await {
        Either::Left((Ok(()), down)) => {
            return tokio::select! {
                ended = down => ended,
                () = record.proxy.eviction() => Err(io::ErrorKind::ConnectionAborted.into()),
            };
        }
        Either::Left((Err(refusal), _)) => refusal,
        Either::Right((Ok(()), up)) => match up.await {
            Ok(()) => return Ok(()),
            Err(refusal) => refusal,
        },
        Either::Right((Err(error), _)) => {
            record.note_cut(&error);
            return Err(error);
        }
    };
    record.fail(&refusal.into());
    to_client.write_all(&ALERT).await
}

async fn copy(from: impl AsyncRead + Unpin, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER_BYTES, from), to).await?;
    to.shutdown().await
}

/// Whether a server could take `opening` for the start of TLS, or `None` if it is too short to tell.
///
/// A record starts with its type and its version. Some servers take any low version, but so does a database's message start
/// whose length is little-endian, so there the rest must be a record that can come first.
fn may_be_tls(opening: &[u8]) -> Option<bool> {
    match opening {
        [20..=24, 3, ..] => Some(true),
        [22, 0..=2, _, 0, 0, ..] | [22, 0..=2, _, _, _, 1, ..] => Some(true),
        [21, 0..=2, _, 0, 2, ..] | [20, 0..=2, _, 0, 1, ..] => Some(true),
        [20..=24] => None,
        [20..=22, 0..=2, rest @ ..] if rest.len() < 4 => None,
        _ => Some(false),
    }
}

/// Reads until the client is seen not to speak TLS, or to name the host of `endpoint`. Gives what it read.
async fn read_opening(
    client: &mut (impl AsyncRead + Unpin),
    endpoint: &Endpoint,
) -> Result<Vec<u8>, Refusal> {
    let mut opening = Vec::with_capacity(4096);
    let mut acceptor = Acceptor::default();
    let mut fed = 0;
    while let Ok(1..) = client.read_buf(&mut opening).await {
        match may_be_tls(&opening) {
            _ if endpoint.port == HTTPS_PORT => {}
            None => continue,
            Some(true) => {}
            Some(false) => return Ok(opening),
        }
        while let Some(mut unread @ [_, ..]) = opening.get(fed..) {
            fed += acceptor
                .read_tls(&mut unread)
                .ok()
                .filter(|count| *count > 0)
                .ok_or(Refusal::NotTls)?;
            let Some(accepted) = acceptor.accept().map_err(|_| Refusal::NotTls)? else { continue };
            let is_right = match (accepted.client_hello().server_name(), &endpoint.host) {
                (Some(name), host) => Host::parse(name).as_ref() == Some(host),
                // TLS does not name an address.
                (None, host) => matches!(host, Host::Address(_)),
            };
            return if is_right { Ok(opening) } else { Err(Refusal::ServerName) };
        }
        if opening.len() > MAX_HELLO_BYTES {
            break;
        }
    }
    if fed == 0 { Ok(opening) } else { Err(Refusal::NotTls) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn hello(name: &str) -> Vec<u8> {
        let config = std::sync::Arc::new(crate::tls::client_config().unwrap());
        let mut client =
            rustls::ClientConnection::new(config, name.to_owned().try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        client.write_tls(&mut bytes).unwrap();
        bytes
    }

    /// The verdict on `bytes` when they arrive `chunk` at a time.
    fn verdict(bytes: &[u8], chunk: usize, endpoint: &str) -> Result<(), Refusal> {
        let chunks = bytes.chunks(chunk).map(std::io::Result::Ok);
        let mut client = tokio_util::io::StreamReader::new(futures_util::stream::iter(chunks));
        let endpoint = Endpoint::parse(endpoint, None).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime
            .block_on(read_opening(&mut client, &endpoint))
            .map(|opening| assert!(bytes.starts_with(&opening)))
    }

    #[test]
    fn tls_must_name_the_host_however_it_is_split() {
        let named = hello("A.example.com");
        let unnamed = hello("192.0.2.1");
        let records =
            named[5..].chunks(9).flat_map(|part| [&[22, 3, 1, 0, part.len() as u8], part].concat());
        let after_an_alert = [&[21, 3, 3, 0, 2, 1, 90], named.as_slice()].concat();
        for (bytes, endpoint, expected) in [
            (named.clone(), "a.example.com:443", Ok(())),
            (records.clone().collect(), "a.example.com.:8443", Ok(())),
            (unnamed.clone(), "192.0.2.1:443", Ok(())),
            (b"SSH-2.0-x\r\n".into(), "a.example.com:22", Ok(())),
            ([&[22, 1, 0, 0, 7, 0], &[0; 272][..]].concat(), "a.example.com:27017", Ok(())),
            ([&[24, 1, 0, 0, 1, 0], &[0; 274][..]].concat(), "a.example.com:27017", Ok(())),
            ([&[22, 1, 0], &named[3..]].concat(), "b.example.com:8443", Err(Refusal::NotTls)),
            (named.clone(), "b.example.com:443", Err(Refusal::ServerName)),
            (records.collect(), "b.example.com:8443", Err(Refusal::ServerName)),
            (named.clone(), "192.0.2.1:443", Err(Refusal::ServerName)),
            (unnamed, "a.example.com:443", Err(Refusal::ServerName)),
            (after_an_alert, "b.example.com:8443", Err(Refusal::NotTls)),
            (named[..40].into(), "a.example.com:443", Err(Refusal::NotTls)),
            (b"GET / HTTP/1.1\r\n\r\n".into(), "a.example.com:443", Err(Refusal::NotTls)),
        ] {
            for chunk in [1, 7, usize::MAX] {
                assert_eq!(verdict(&bytes, chunk, endpoint), expected, "{endpoint} {chunk}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_other_bytes_pass_for_tls(rest: Vec<u8>, chunk in 1usize..20) {
            prop_assert!(verdict(&[&[22, 3, 1][..], &rest].concat(), chunk, "a.example.com:8443").is_err());
        }
    }
}
