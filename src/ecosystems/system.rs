//! What an ecosystem of programs and libraries, as conda is, does for the others and for the agent's commands.

/// Packages that serve the whole sandbox, and are installed outside its workspace.
pub trait SystemPackages: Send + Sync {
    /// The spec of `version` of the runtime of `language`, and the folder that it gets to itself.
    fn runtime(&self, language: &str, version: &str) -> Option<(String, String)>;

    /// The installer's argument that asks for the very `file` that was once served. One release may have many.
    fn exact_argument(&self, file: &str) -> Option<String>;

    /// The packages that have what a program lacked, going by the end of its `output` and by its `command`, if that is known.
    fn wanted_by(&self, command: &str, output: &str) -> Vec<String>;
}

/// The key of a platform that has the folder of its runtime, if that is such a package and not the image's.
pub const RUNTIME: &str = "runtime";
