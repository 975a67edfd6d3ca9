//! The releases to take in place of one that an advisory hides.

use crate::ecosystems::registry::{Hide, Protocol, RegistryFile};

/// Fills in the ways round each advisory of a filtered page. `files` come oldest version first.
pub fn note_clean_releases(files: &mut [RegistryFile], protocol: &dyn Protocol) {
    if files.iter().any(|file| matches!(file.hidden, Some(Hide::Advisory(_)))) {
        note(files, |file| {
            file.is_usable && !file.is_discouraged && !protocol.is_prerelease(&file.version)
        });
        // Some packages have only pre-releases, or are deprecated as a whole.
        note(files, |file| file.is_usable);
    }
}

/// Notes the nearest files that `count`, for each flagged one that has no way round yet.
fn note(files: &mut [RegistryFile], counts: impl Fn(&RegistryFile) -> bool) {
    let is_clean = |file: &RegistryFile| file.hidden.is_none();
    let mut before = None;
    let mut earlier = Vec::new();
    for file in files.iter() {
        if matches!(file.hidden, Some(Hide::Advisory(_))) {
            earlier.push(before.clone());
        } else if is_clean(file) && counts(file) {
            before = Some(file.version.clone());
        }
    }
    let mut after = None;
    let mut young_fix = None;
    for file in files.iter_mut().rev() {
        let counts = counts(file);
        let is_clean = is_clean(file);
        match &mut file.hidden {
            Some(Hide::Advisory(flagged)) => {
                let before = earlier.pop().flatten();
                if flagged.clean == [None, None] {
                    flagged.clean = [before, after.clone()];
                    flagged.young_fix = flagged.young_fix.take().or_else(|| young_fix.clone());
                }
            }
            _ if !counts => {}
            Some(Hide::TooYoung(age)) if after.as_ref() != Some(&file.version) => {
                young_fix = Some((file.version.clone(), age.clone()));
            }
            _ if is_clean => (after, young_fix) = (Some(file.version.clone()), None),
            _ => {}
        }
    }
}
