//! Makes a small wheel.

use std::collections::BTreeMap;
use std::io::{self, Cursor, Write};

/// The name and the bytes of a wheel that installs one `file`. `info` is added to its `.dist-info`.
pub(super) fn make(
    name: &str,
    version: &str,
    requires: &[String],
    file: (String, String),
    mut info: BTreeMap<&str, String>,
) -> io::Result<(String, Vec<u8>)> {
    let stem = format!("{}-{version}", name.replace('-', "_"));
    let requires =
        String::from_iter(requires.iter().map(|spec| format!("Requires-Dist: {spec}\n")));
    info.insert(
        "METADATA",
        format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"),
    );
    info.insert(
        "WHEEL",
        "Wheel-Version: 1.0\nGenerator: ak-sandbox\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            .into(),
    );
    let info =
        info.into_iter().map(|(path, content)| (format!("{stem}.dist-info/{path}"), content));
    let mut members = Vec::from_iter([file].into_iter().chain(info));
    let record = format!("{stem}.dist-info/RECORD");
    let listed = members
        .iter()
        .map(|(path, _)| path)
        .chain([&record])
        .map(|path| format!("{path},,\n"))
        .collect();
    members.push((record, listed));
    let mut wheel = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (path, content) in members {
        wheel.start_file(
            path,
            zip::write::SimpleFileOptions::default()
                .compression_method(zip::CompressionMethod::Stored),
        )?;
        wheel.write_all(content.as_bytes())?;
    }
    Ok((format!("{stem}-py3-none-any.whl"), wheel.finish()?.into_inner()))
}
