//! The rules below the top level: no files import each other in a circle, and a type's methods are
//! in the file that defines it.

use std::collections::{BTreeMap, BTreeSet};

use crate::source::Source;

/// The position of the file that defines what an absolute path names. Re-exports are followed.
fn definition(sources: &[Source], path: &[String]) -> Option<usize> {
    let (position, source) = sources
        .iter()
        .enumerate()
        .filter(|(_, source)| path.starts_with(&source.module))
        .max_by_key(|(_, source)| source.module.len())?;
    let Some(name) = path.get(source.module.len()) else { return Some(position) };
    if source.definitions.contains(name) {
        return Some(position);
    }
    let suffix = format!("::{name}");
    let import = source.paths.iter().find(|import| import.ends_with(&suffix))?;
    let import = source.absolute(import);
    if path.starts_with(&import) { None } else { definition(sources, &import) }
}

fn imports(sources: &[Source]) -> Vec<BTreeSet<usize>> {
    let imports_of = |(own, source): (usize, &Source)| {
        let paths: BTreeSet<_> =
            source.used_paths().iter().map(|path| source.absolute(path)).collect();
        let files = paths.iter().filter_map(|path| definition(sources, path));
        files.filter(|&file| file != own).collect()
    };
    sources.iter().enumerate().map(imports_of).collect()
}

/// The shortest chain of imports that leads from a file back to itself.
fn circle_through(start: usize, imports: &[BTreeSet<usize>]) -> Option<Vec<usize>> {
    let mut chains = BTreeMap::from([(start, vec![start])]);
    let mut frontier = vec![start];
    while !frontier.is_empty() {
        for file in std::mem::take(&mut frontier) {
            if imports[file].contains(&start) {
                return chains.remove(&file);
            }
            for &next in &imports[file] {
                if !chains.contains_key(&next) {
                    chains.insert(next, [&chains[&file][..], &[next]].concat());
                    frontier.push(next);
                }
            }
        }
    }
    None
}

fn circles(sources: &[Source]) -> Vec<String> {
    let imports = imports(sources);
    let mut seen = BTreeSet::new();
    (0..sources.len())
        .filter_map(|start| circle_through(start, &imports))
        .filter(|circle| seen.insert(BTreeSet::from_iter(circle.clone())))
        .map(|circle| {
            let names: Vec<_> = circle.iter().map(|&at| sources[at].module.join("/")).collect();
            names.join(" -> ")
        })
        .collect()
}

fn stray_methods(sources: &[Source]) -> Vec<String> {
    let mut strays = Vec::new();
    for source in sources {
        for name in source.implemented_types() {
            if !source.definitions.contains(name) {
                strays.push(format!("{} adds methods to {name}", source.file.display()));
            }
        }
    }
    strays
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let circles = circles(&Source::all());
    assert!(circles.is_empty(), "\n{}", circles.join("\n"));
}

#[test]
fn a_type_has_its_methods_in_one_file() {
    let strays = stray_methods(&Source::all());
    assert!(strays.is_empty(), "\n{}", strays.join("\n"));
}

#[test]
fn a_circle_through_a_reexport_is_noticed() {
    let sources = |c| {
        [
            Source::new("a.rs", "mod b;\nmod c;\npub use self::{b::B, c::C};"),
            Source::new("a/b.rs", "use super::C;\npub struct B(C);"),
            Source::new("a/c.rs", c),
        ]
    };
    assert_eq!(circles(&sources("pub struct C;")), [""; 0]);
    assert_eq!(circles(&sources("pub struct C(crate::a::B);")), ["a/b -> a/c"]);
}

#[test]
fn methods_in_another_file_are_noticed() {
    let code = "struct Own<T>(T);\nimpl<T> Own<T> {}\nimpl Drop for Other {}\nimpl Other {}";
    assert_eq!(stray_methods(&[Source::new("a.rs", code)]), ["a.rs adds methods to Other"]);
}
