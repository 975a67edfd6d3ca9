//! Runs a command of the operator's that prints a credential.

use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncReadExt;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_OUTPUT_BYTES: u64 = 64 * 1024;

/// The one line that `argv` prints. The error says how it failed, and quotes neither its output nor its arguments, since
/// either may hold the credential.
pub async fn run(argv: &[String]) -> Result<Vec<u8>, String> {
    let run = async {
        let (program, arguments) = argv.split_first().ok_or(std::io::ErrorKind::InvalidInput)?;
        let mut command = tokio::process::Command::new(program);
        command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.kill_on_drop(true).spawn()?;
        let mut output = Vec::new();
        if let Some(stdout) = child.stdout.take() {
            stdout.take(MAX_OUTPUT_BYTES).read_to_end(&mut output).await?;
        }
        std::io::Result::Ok((child.wait().await?, output))
    };
    let (status, output) = tokio::time::timeout(TIMEOUT, run)
        .await
        .map_err(|_| format!("did not end within {} s", TIMEOUT.as_secs()))?
        .map_err(|error| format!("could not be run ({error})"))?;
    match output.trim_ascii() {
        _ if !status.success() => Err(format!("failed ({status})")),
        line if line.is_empty() || line.contains(&b'\n') => {
            Err("did not print one line with a token or user:password".into())
        }
        line => Ok(line.to_vec()),
    }
}
