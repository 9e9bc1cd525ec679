//! Reads the source files well enough to tell what each one names and defines.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

/// The words that introduce an item which another file can import.
const ITEM_KEYWORDS: &[&str] = &["struct", "enum", "trait", "type", "fn", "const", "static"];

pub struct Source {
    /// Relative to `src`.
    pub file: PathBuf,
    /// The module that the file holds, such as `["session", "calls"]`.
    pub module: Vec<String>,
    /// The text, less comments and tests.
    pub code: String,
    pub paths: Vec<String>,
    /// The names that the file itself declares, as opposed to re-exporting them.
    pub definitions: BTreeSet<String>,
}

impl Source {
    pub fn new(file: impl Into<PathBuf>, text: &str) -> Self {
        let file = file.into();
        let module = file.with_extension("").iter().map(|it| it.display().to_string()).collect();
        // An inline test module is the last item of its file.
        let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let lines: Vec<_> =
            text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        // A visibility such as `pub(in crate::session)` imports nothing.
        let code = lines.join("\n").replace("pub(in crate::", "pub(in ");
        Self { file, module, paths: paths(&code), definitions: definitions(&code), code }
    }

    /// Every file of the product.
    pub fn all() -> Vec<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        let (mut unread, mut sources) = (vec![root.clone()], Vec::new());
        while let Some(path) = unread.pop() {
            if path.file_stem().is_some_and(|stem| stem == "tests" || stem == "testing") {
                continue;
            }
            if path.is_dir() {
                unread.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let text = fs::read_to_string(&path).unwrap();
                sources.push(Self::new(path.strip_prefix(&root).unwrap(), &text));
            }
        }
        sources.sort_by(|a, b| a.file.cmp(&b.file));
        sources
    }

    /// The paths that the file depends on, which leaves out what it only re-exports.
    pub fn used_paths(&self) -> Vec<&String> {
        let is_reexport = |statement: &str| {
            let line = statement.lines().find(|line| !line.is_empty()).unwrap_or_default();
            line.starts_with("pub") && words(line).take(3).any(|word| word == "use")
        };
        let rest = self.code.split_inclusive(';').filter(|statement| !is_reexport(statement));
        let used: BTreeSet<_> = rest.flat_map(words).collect();
        let is_used = |path: &&String| path.rsplit("::").next().is_some_and(|it| used.contains(it));
        self.paths.iter().filter(is_used).collect()
    }

    /// A path as seen from the crate's root. One that names another crate leads nowhere in ours.
    pub fn absolute(&self, path: &str) -> Vec<String> {
        let mut absolute = self.module.clone();
        for segment in path.split("::") {
            match segment {
                "crate" => absolute.clear(),
                "super" => drop(absolute.pop()),
                "self" => {}
                name => absolute.push(name.to_owned()),
            }
        }
        absolute
    }

    /// The types that get inherent methods in this file.
    pub fn implemented_types(&self) -> BTreeSet<&str> {
        let headers = self.code.lines().filter_map(|line| line.strip_prefix("impl"));
        headers
            .filter(|header| !words(header).any(|word| word == "for"))
            .filter_map(|header| {
                let name =
                    if header.starts_with('<') { header.rsplit_once("> ")?.1 } else { header };
                words(name).next()
            })
            .collect()
    }
}

/// Every `a::b` path, with `a::{b, c}` spelt out as `a::b` and `a::c`.
fn paths(code: &str) -> Vec<String> {
    let mut prefixes = vec![String::new()];
    let mut paths = Vec::new();
    let ends_path = |letter: char| !letter.is_alphanumeric() && !"_:".contains(letter);
    for piece in code.split_inclusive(ends_path) {
        let word = piece.trim_end_matches(ends_path);
        let path = format!("{}{word}", prefixes.last().map_or("", String::as_str));
        if piece.ends_with("::{") {
            prefixes.push(path);
            continue;
        }
        if path.contains("::") && !word.is_empty() {
            paths.push(path);
        }
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
    paths
}

fn definitions(code: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for line in code.lines().filter(|line| !line.starts_with(' ')) {
        let words: Vec<_> = words(line).take(6).collect();
        let items = words.windows(2).filter(|pair| ITEM_KEYWORDS.contains(&pair[0]));
        names.extend(items.map(|pair| pair[1].to_owned()));
    }
    names
}

pub fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| !word.is_empty())
}
