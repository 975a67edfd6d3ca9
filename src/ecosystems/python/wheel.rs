//! Makes a small wheel.

use std::io::{self, Cursor, Write};

/// The name and the bytes of a wheel that has only an empty module, which is named as the package is.
pub(super) fn with_empty_module(name: &str) -> io::Result<(String, Vec<u8>)> {
    let info = format!("{name}-1.0.dist-info");
    let mut members = vec![
        (format!("{name}.py"), String::new()),
        (
            format!("{info}/METADATA"),
            format!("Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"),
        ),
        (
            format!("{info}/WHEEL"),
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n".into(),
        ),
    ];
    let record = format!("{info}/RECORD");
    let paths = members.iter().map(|(path, _)| path).chain([&record]);
    let listed = paths.map(|path| format!("{path},,\n")).collect();
    members.push((record, listed));
    let options =
        zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    let mut wheel = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (path, content) in members {
        wheel.start_file(path, options)?;
        wheel.write_all(content.as_bytes())?;
    }
    Ok((format!("{name}-1.0-py3-none-any.whl"), wheel.finish()?.into_inner()))
}
