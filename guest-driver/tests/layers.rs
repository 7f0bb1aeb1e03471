//! Calls and includes run one way, in the order of `Kbuild`. `make` must have run.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::objects::{build_folder, symbols};

/// The objects that `Kbuild` lists, from the lowest up.
fn objects() -> Vec<PathBuf> {
    let kbuild = fs::read_to_string(crate::driver_folder().join("Kbuild")).unwrap();
    let lists = kbuild.lines().filter_map(|line| {
        let (_, list) = line.split_once("$(addprefix ")?;
        list.strip_suffix(')')?.split_once(',')
    });
    let paths = lists.flat_map(|(folder, names)| {
        let names = names.split_whitespace();
        names.map(move |name| Path::new(folder).join(name))
    });
    paths.collect()
}

fn layers() -> Vec<PathBuf> {
    let folder = |object: &PathBuf| object.parent().unwrap().to_owned();
    let mut layers: Vec<_> = objects().iter().map(folder).collect();
    layers.dedup();
    layers
}

/// The files of a layer that have this extension.
fn files_in(layer: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(crate::driver_folder().join(layer)).unwrap();
    let paths = entries.map(|entry| layer.join(entry.unwrap().file_name()));
    let has_extension = |path: &PathBuf| path.extension().is_some_and(|it| it == extension);
    paths.filter(has_extension).collect()
}

#[test]
fn kbuild_lists_each_source_once_and_each_layer_in_one_piece() {
    let sources = layers().into_iter().flat_map(|it| files_in(&it, "c"));
    let mut found: Vec<_> = sources.map(|source| source.with_extension("o")).collect();
    let mut listed = objects();
    found.sort();
    listed.sort();
    assert!(listed.len() > 20);
    assert_eq!(found, listed);
}

#[test]
fn a_file_calls_only_those_before_it() {
    let objects = objects();
    let built = |index: usize| build_folder().join("guest-driver").join(&objects[index]);
    let mut homes = HashMap::new();
    for index in 0..objects.len() {
        let defined = symbols(&built(index), &["--defined-only", "--extern-only"]);
        homes.extend(defined.into_iter().map(|name| (name, index)));
    }
    let (mut downward, mut upward) = (0, Vec::new());
    for (index, object) in objects.iter().enumerate() {
        for name in symbols(&built(index), &["--undefined-only"]) {
            match homes.get(&name) {
                Some(&home) if home > index => {
                    upward.push(format!("{object:?} uses {name} of {:?}", objects[home]));
                }
                Some(_) => downward += 1,
                None => {}
            }
        }
    }
    assert!(downward > 100, "only {downward} calls were seen");
    assert!(upward.is_empty(), "{upward:#?}");
}

/// An inline function or a structure's field leaves no symbol.
#[test]
fn a_layer_includes_no_header_of_a_higher_one() {
    let layers = layers();
    for (index, layer) in layers.iter().enumerate() {
        for file in [files_in(layer, "c"), files_in(layer, "h")].concat() {
            let text = fs::read_to_string(crate::driver_folder().join(&file)).unwrap();
            for header in text.lines().filter_map(|it| it.strip_prefix("#include \"")) {
                let home = Path::new("src").join(header).parent().unwrap().to_owned();
                let is_higher = layers[index + 1..].contains(&home);
                assert!(!is_higher, "{file:?} includes \"{header}");
            }
        }
    }
}
