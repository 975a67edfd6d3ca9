//! One ecosystem's offline export: indexed once for all the workers that share a cache, and again when it changes.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rawzip::{CompressionMethod, ZipArchive};
use tokio::sync::Mutex;

use crate::config::Age;
use crate::ecosystems::Ecosystem;
use crate::gateway::upstream::cache::Cache;
use crate::gateway::upstream::table::{Fingerprint, Table, Writer, fingerprint};
use crate::gateway::vet::advisories::record::Record;
use crate::text;

const MAX_RECORD_BYTES: u64 = 16 * 1024 * 1024;
/// How long another worker is given to index the export, before this one does so too.
const TURN_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_CLOCK_SKEW: jiff::SignedDuration = jiff::SignedDuration::from_hours(24);
const TURN_POLL: Duration = Duration::from_millis(50);

/// What was last made of the export: its index, or what is wrong with its contents.
type Known = Option<(Fingerprint, Result<Arc<Table>, String>)>;

pub struct Export {
    ecosystem: &'static dyn Ecosystem,
    /// Its path in `package_advisories.path`.
    name: String,
    path: PathBuf,
    max_age: Age,
    cache: Arc<Cache>,
    /// Its lock makes installs that come together share one reading.
    known: Arc<Mutex<Known>>,
    is_damaged: AtomicBool,
}

enum Fault {
    /// The export is not what it should be, and will stay so until it changes.
    Corrupt(String),
    /// The index could not be written.
    Disk(io::Error),
}

fn corrupt(cause: impl ToString) -> Fault {
    Fault::Corrupt(text::detail(&cause.to_string()))
}

/// A file that is replaced, or written to, gets another.
fn state(file: &Metadata) -> Fingerprint {
    let times = (file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec());
    fingerprint(&format!("{:?}", (file.ino(), file.len(), times)))
}

impl Export {
    /// `None` for an ecosystem that no advisories cover.
    pub fn new(
        folder: &Path,
        ecosystem: &'static dyn Ecosystem,
        max_age: Age,
        cache: Arc<Cache>,
    ) -> Option<Self> {
        let name = format!("{}/all.zip", ecosystem.osv_name()?);
        let path = folder.join(&name);
        let (known, is_damaged) = Default::default();
        Some(Self { ecosystem, name, path, max_age, cache, known, is_damaged })
    }

    /// The index of the export as it is now. The work goes on if the caller gives up, for the next one's sake.
    pub async fn open(self: &Arc<Self>) -> Result<Arc<Table>, String> {
        let export = Arc::clone(self);
        let mut known = Arc::clone(&self.known).lock_owned().await;
        let opened = tokio::task::spawn_blocking(move || export.refresh(&mut known)).await;
        let opened = opened.unwrap_or_else(|_| Err("cannot be read".into()));
        opened.map_err(|cause| format!("{} {cause}", self.name))
    }

    /// What tells the file from any other, if it is there. It blocks.
    pub fn state(&self) -> Option<Fingerprint> {
        self.path.metadata().ok().as_ref().map(state)
    }

    /// Has the next install index the export again.
    pub fn mark_damaged(&self) {
        self.is_damaged.store(true, Ordering::Relaxed);
    }

    fn refresh(&self, known: &mut Known) -> Result<Arc<Table>, String> {
        let unreadable = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => "is missing from package_advisories.path".to_owned(),
            _ => format!("cannot be read ({error})"),
        };
        // Without the flag, a named pipe would be waited for.
        let flags = rustix::fs::OFlags::NONBLOCK.bits() as i32;
        let file =
            File::options().read(true).custom_flags(flags).open(&self.path).map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        let written = jiff::Timestamp::from_second(metadata.mtime()).unwrap_or_default();
        if self.max_age.has_passed(written) {
            return Err(format!(
                "was written at {written}, which is older than max_age ({})",
                self.max_age.written
            ));
        }
        if written.duration_since(jiff::Timestamp::now()) > MAX_CLOCK_SKEW {
            return Err(format!("is dated {written}, in the future, so its age cannot be told"));
        }
        let now = state(&metadata);
        let is_damaged = self.is_damaged.swap(false, Ordering::Relaxed);
        if let Some((_, table)) = known.as_ref().filter(|(then, _)| *then == now && !is_damaged) {
            return table.clone();
        }
        let table = match self.find_or_index(&file, now, is_damaged) {
            Ok(table) => Ok(Arc::new(table)),
            Err(Fault::Corrupt(cause)) => Err(format!("is corrupt ({cause})")),
            Err(Fault::Disk(error)) => {
                return Err(format!(
                    "cannot be indexed in package_cache_dir or the temporary directory ({error})"
                ));
            }
        };
        known.insert((now, table)).1.clone()
    }

    fn find_or_index(
        &self,
        export: &File,
        now: Fingerprint,
        is_damaged: bool,
    ) -> Result<Table, Fault> {
        let path = std::path::absolute(&self.path).unwrap_or_else(|_| self.path.clone());
        // With the user, since a worker believes only its own user's index.
        let key = format!("{path:?} {:?}", rustix::process::geteuid());
        let find = || Table::open(self.cache.index(&key).filter(|_| !is_damaged)?, now).ok();
        let deadline = Instant::now() + TURN_TIMEOUT;
        let _turn = loop {
            if let Some(table) = find() {
                return Ok(table);
            }
            match self.cache.try_lock(&key) {
                Ok(None) if Instant::now() < deadline => std::thread::sleep(TURN_POLL),
                turn => break turn,
            }
        };
        if let Some(table) = find() {
            return Ok(table);
        }
        let mut fault = io::ErrorKind::StorageFull.into();
        for scratch in (0..).map_while(|attempt| self.cache.scratch(true, attempt)) {
            let indexed = scratch.map_err(Fault::Disk).and_then(|scratch| {
                index(self.ecosystem, export, scratch.as_file(), now)?;
                let file = scratch.as_file().try_clone();
                let table = file.and_then(|file| Table::open(file, now)).map_err(Fault::Disk)?;
                // If it cannot be kept, it still serves this worker.
                drop(self.cache.keep_index(&key, scratch));
                Ok(table)
            });
            match indexed {
                Err(Fault::Disk(error)) => fault = error,
                indexed => return indexed,
            }
        }
        Err(Fault::Disk(fault))
    }
}

fn index(
    ecosystem: &dyn Ecosystem,
    export: &File,
    index: &File,
    now: Fingerprint,
) -> Result<(), Fault> {
    let mut writer = Writer::new(index);
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let archive = ZipArchive::from_file(export.try_clone().map_err(Fault::Disk)?, &mut buffer)
        .map_err(|error| corrupt(format!("it is not a whole zip file: {error}")))?;
    let mut members = archive.entries(&mut buffer);
    let mut count = 0;
    let mut has_any = false;
    let mut json = Vec::new();
    while let Some(member) = members.next_entry().map_err(corrupt)? {
        count += 1;
        let name = String::from_utf8_lossy(member.file_path().as_ref()).into_owned();
        // An archiver may add folders, and hidden files of its own.
        let filename = name.rsplit('/').next().unwrap_or_default();
        if filename.starts_with('.') || !filename.ends_with(".json") {
            continue;
        }
        let at_member = |cause: String| corrupt(format!("{}: {cause}", text::name(&name)));
        let stored = archive.get_entry(member.wayfinder()).map_err(corrupt)?;
        let content: Box<dyn Read> = match member.compression_method() {
            CompressionMethod::STORE => Box::new(stored.reader()),
            CompressionMethod::DEFLATE => {
                Box::new(flate2::read::DeflateDecoder::new(stored.reader()))
            }
            _ => return Err(at_member("it is neither stored nor deflated".into())),
        };
        json.clear();
        let read =
            stored.verifying_reader(content).take(MAX_RECORD_BYTES + 1).read_to_end(&mut json);
        if read.map_err(|error| at_member(error.to_string()))? as u64 > MAX_RECORD_BYTES {
            return Err(at_member("it is over the limit of 16 MiB".into()));
        }
        let record: Record =
            serde_json::from_slice(&json).map_err(|error| at_member(error.to_string()))?;
        has_any |= record.is_about(ecosystem);
        for (package, entry) in record.entries(ecosystem) {
            if writer.is_full() {
                return Err(corrupt("it has over 10 million entries, which is the limit"));
            }
            let entry = serde_json::to_vec(&entry).map_err(corrupt)?;
            writer.add(&package, &entry).map_err(Fault::Disk)?;
        }
    }
    if !export.metadata().is_ok_and(|after| state(&after) == now) {
        Err(corrupt("it changed while it was read"))
    } else if count < archive.entries_hint() {
        Err(corrupt("it has fewer records than it says"))
    } else if !has_any {
        let name = ecosystem.osv_name().unwrap_or_default();
        Err(corrupt(format!("it has no record of any {name} package")))
    } else {
        writer.finish(now).map_err(Fault::Disk)
    }
}

/// Fails unless the file at `path` could be used as the export of the ecosystem that OSV calls `osv_name`. It blocks.
pub fn check_export(path: &Path, osv_name: &str) -> crate::error::Result<()> {
    let check = || {
        let ecosystem =
            crate::ecosystems::ALL.iter().find(|known| known.osv_name() == Some(osv_name));
        let ecosystem = ecosystem.ok_or_else(|| corrupt("it is of an unknown ecosystem"))?;
        let export = File::open(path).map_err(Fault::Disk)?;
        let now = state(&export.metadata().map_err(Fault::Disk)?);
        index(*ecosystem, &export, &tempfile::tempfile().map_err(Fault::Disk)?, now)
    };
    check().map_err(|fault| {
        crate::error::ErrorCode::Registry.error(match fault {
            Fault::Corrupt(cause) => format!("it is corrupt ({cause})"),
            Fault::Disk(error) => format!("it cannot be checked ({error})"),
        })
    })
}
