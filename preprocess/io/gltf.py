"""Parses glTF 2.0 and GLB. trimesh does not keep the node order."""

import functools
from collections import defaultdict

import numpy as np
from etils import epath
from jaxtyping import Float, Int, Shaped

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Level
from meshmae_preprocess.io.attributes import make_categories, make_colors, make_numbers
from meshmae_preprocess.io.gltf_data import GltfData, Json
from meshmae_preprocess.io.limits import check_mesh_size
from meshmae_preprocess.io.parsed_mesh import NamedAttribute, ParsedMesh, triangulate_strips
from meshmae_preprocess.io.scene import concatenate_meshes, instantiate_mesh

TRIANGLES, TRIANGLE_STRIP, TRIANGLE_FAN = 4, 5, 6
IDENTITY_TRS = {"translation": (0.0, 0.0, 0.0), "rotation": (0.0, 0.0, 0.0, 1.0), "scale": (1.0, 1.0, 1.0)}


def parse(data: bytes, path: epath.Path) -> ParsedMesh:
    """Flattens the default scene, in the order of the `nodes` array. `path` locates external buffers."""
    gltf = GltfData(data, path)
    nodes = gltf.document.get("nodes") or [{"mesh": index} for index in range(len(gltf.document.get("meshes", [])))]
    world_transforms, scene_nodes = _traverse_nodes(gltf, nodes)
    mesh_nodes = [index for index in scene_nodes if "mesh" in nodes[index]]
    _check_scene_size(gltf, [nodes[index] for index in mesh_nodes])

    read_mesh = functools.cache(functools.partial(_read_mesh, gltf, world_transforms))
    parts = []
    for index in mesh_nodes:
        node, mesh = nodes[index], gltf.get_item("meshes", nodes[index]["mesh"])
        morph_weights = tuple(map(float, node.get("weights") or mesh.get("weights") or ()))
        part = read_mesh(node["mesh"], node.get("skin"), morph_weights)
        # The joints alone position a skinned mesh.
        transform = np.eye(4) if "skin" in node else world_transforms[index]
        name = str(node.get("name") or mesh.get("name") or f"node_{index}")
        parts.append(instantiate_mesh(part, transform @ _read_instance_transforms(gltf, node), name))
    return concatenate_meshes(parts)


def _traverse_nodes(gltf: GltfData, nodes: list[Json]) -> tuple[Float[np.ndarray, "nodes 4 4"], list[int]]:
    """Returns the world transforms of all nodes, and the sorted indices of those in the default scene."""
    parents: dict[int, int] = {}
    for index, node in enumerate(nodes):
        for child in node.get("children", ()):
            gltf.get_item("nodes", child)
            if child in parents:
                raise InputError(f"invalid glTF: node {child} has more than one parent")
            parents[child] = index
    order = [index for index in range(len(nodes)) if index not in parents]
    scene_nodes = set(order)
    if gltf.document.get("scenes") and gltf.document.get("nodes"):
        scene_nodes = set(gltf.get_item("scenes", gltf.document.get("scene", 0)).get("nodes", ()))

    transforms = _compute_local_transforms(nodes)
    for index in order:  # The list grows during this breadth-first traversal.
        order.extend(nodes[index].get("children", ()))
        if index in parents:
            transforms[index] = transforms[parents[index]] @ transforms[index]
            if parents[index] in scene_nodes:
                scene_nodes.add(index)
    if len(order) < len(nodes):
        raise InputError("invalid glTF: the node hierarchy has a cycle")
    for index in scene_nodes.difference(order):
        gltf.get_item("nodes", index)
    return transforms, sorted(scene_nodes)


def _compute_local_transforms(nodes: list[Json]) -> Float[np.ndarray, "nodes 4 4"]:
    translations, rotations, scales = (
        np.array([node.get(key, default) for node in nodes], np.float64).reshape(len(nodes), len(default))
        for key, default in IDENTITY_TRS.items()
    )
    transforms = _compose_transforms(translations, rotations, scales)
    for index, node in enumerate(nodes):
        if "matrix" in node:
            transforms[index] = np.array(node["matrix"], np.float64).reshape(4, 4).T
    return transforms


def _compose_transforms(
    translations: Shaped[np.ndarray, "count 3"],
    quaternions: Shaped[np.ndarray, "count 4"],
    scales: Shaped[np.ndarray, "count 3"],
) -> Float[np.ndarray, "count 4 4"]:
    """Returns the matrices that scale, then rotate, then translate."""
    transforms = np.tile(np.eye(4), (len(translations), 1, 1))
    is_rotated = (quaternions[:, :3] != 0).any(axis=1)
    if is_rotated.any():
        from scipy.spatial.transform import Rotation  # The import is slow, and most scans have no rotation.

        transforms[is_rotated, :3, :3] = Rotation.from_quat(quaternions[is_rotated].astype(np.float64)).as_matrix()
    transforms[:, :3, :3] *= scales[:, None, :]
    transforms[:, :3, 3] = translations
    return transforms


def _get_instance_accessors(node: Json) -> dict[str, int]:
    """Returns the accessors of EXT_mesh_gpu_instancing, by the keys of IDENTITY_TRS."""
    accessors = node.get("extensions", {}).get("EXT_mesh_gpu_instancing", {}).get("attributes", {})
    return {key: accessors[key.upper()] for key in IDENTITY_TRS if key.upper() in accessors}


def _count_instances(gltf: GltfData, node: Json) -> int:
    return max(map(gltf.get_count, _get_instance_accessors(node).values()), default=1)


def _read_instance_transforms(gltf: GltfData, node: Json) -> Float[np.ndarray, "instances 4 4"]:
    """Returns the transforms of EXT_mesh_gpu_instancing, or one identity matrix."""
    accessors = _get_instance_accessors(node)
    if not accessors:
        return np.eye(4)[None]
    count = _count_instances(gltf, node)
    translations, rotations, scales = (
        gltf.read_accessor(accessors[key]) if key in accessors else np.tile(default, (count, 1))
        for key, default in IDENTITY_TRS.items()
    )
    return _compose_transforms(translations, rotations, scales)


def _batch_primitives(gltf: GltfData, mesh_index: int) -> list[list[Json]]:
    """Returns a mesh's surface primitives in order, with consecutive ones that share their vertices in one list."""
    batches: list[list[Json]] = []
    for primitive in gltf.get_item("meshes", mesh_index).get("primitives", ()):
        is_surface = primitive.get("mode", TRIANGLES) in (TRIANGLES, TRIANGLE_STRIP, TRIANGLE_FAN)
        if is_surface and "POSITION" in primitive.get("attributes", ()):
            if not batches or any(primitive.get(key) != batches[-1][0].get(key) for key in ("attributes", "targets")):
                batches.append([])
            batches[-1].append(primitive)
    return batches


def _check_scene_size(gltf: GltfData, mesh_nodes: list[Json]) -> None:
    """Checks the size of the flattened scene from the declared counts, before any data is read."""
    instance_counts: dict[int, int] = defaultdict(int)
    for node in mesh_nodes:
        instance_counts[node["mesh"]] += _count_instances(gltf, node)
    check_mesh_size(0, sum(instance_counts.values()))
    num_vertices = num_faces = 0
    for mesh_index, instance_count in instance_counts.items():
        for batch in _batch_primitives(gltf, mesh_index):
            positions = batch[0]["attributes"]["POSITION"]
            num_vertices += instance_count * gltf.get_count(positions)
            for primitive in batch:
                index_count = gltf.get_count(primitive.get("indices", positions))
                is_list = primitive.get("mode", TRIANGLES) == TRIANGLES
                num_faces += instance_count * (index_count // 3 if is_list else max(index_count - 2, 0))
    check_mesh_size(num_vertices, num_faces)


def _read_mesh(
    gltf: GltfData,
    world_transforms: Float[np.ndarray, "nodes 4 4"],
    mesh_index: int,
    skin_index: int | None,
    morph_weights: tuple[float, ...],
) -> ParsedMesh:
    joint_transforms = None if skin_index is None else _compute_joint_transforms(gltf, skin_index, world_transforms)
    batches = _batch_primitives(gltf, mesh_index)
    return concatenate_meshes([_read_batch(gltf, batch, joint_transforms, morph_weights) for batch in batches])


def _read_batch(
    gltf: GltfData,
    primitives: list[Json],
    joint_transforms: Float[np.ndarray, "joints 4 4"] | None,
    morph_weights: tuple[float, ...],
) -> ParsedMesh:
    """Reads primitives that share their vertices, with morph targets and skinning applied."""
    accessors = primitives[0]["attributes"]
    vertices = gltf.read_accessor(accessors["POSITION"]).astype(np.float64)
    if vertices.shape[1] != 3:
        raise InputError(f"invalid glTF: POSITION has {vertices.shape[1]} components, expected 3")
    for weight, target in zip(morph_weights, primitives[0].get("targets", ()), strict=False):
        if weight and "POSITION" in target:
            vertices += weight * gltf.read_accessor(target["POSITION"])
    if joint_transforms is not None and "JOINTS_0" in accessors:
        vertices = _apply_skin(gltf, accessors, vertices, joint_transforms)

    triangles = [_read_triangles(gltf, primitive, len(vertices)) for primitive in primitives]
    face_counts = [len(faces) for faces in triangles]
    attributes = _read_vertex_attributes(gltf, accessors, len(vertices))
    if any("material" in primitive for primitive in primitives):
        names = [_get_material_name(gltf, primitive) for primitive in primitives]
        indices = np.repeat(np.arange(len(names)), face_counts)
        attributes.append(("materials", make_categories(Level.FACE, names, indices)))
    return ParsedMesh(vertices, np.concatenate(triangles).ravel(), np.full(sum(face_counts), 3), attributes)


def _get_material_name(gltf: GltfData, primitive: Json) -> str:
    """Returns an empty string for a primitive without a valid material."""
    index, materials = primitive.get("material"), gltf.document.get("materials", [])
    if type(index) is not int or not 0 <= index < len(materials):
        return ""
    return str(materials[index].get("name") or f"material_{index}")


def _read_triangles(gltf: GltfData, primitive: Json, num_vertices: int) -> Int[np.ndarray, "faces 3"]:
    is_indexed, mode = "indices" in primitive, primitive.get("mode", TRIANGLES)
    indices = gltf.read_accessor(primitive["indices"])[:, 0].astype(np.int64) if is_indexed else np.arange(num_vertices)
    if mode == TRIANGLE_STRIP:
        return indices[triangulate_strips(np.array([0]), np.array([len(indices)]))]
    if mode == TRIANGLE_FAN:
        return np.stack(np.broadcast_arrays(indices[:1], indices[1:-1], indices[2:]), axis=1)
    return indices[: len(indices) // 3 * 3].reshape(-1, 3)


def _read_vertex_attributes(gltf: GltfData, accessors: dict[str, int], num_vertices: int) -> list[NamedAttribute]:
    """Reads COLOR_0, and the scalar application-specific attributes, whose names start with an underscore."""
    attributes = []
    for name, index in accessors.items():
        if (name == "COLOR_0" or name.startswith("_")) and gltf.get_count(index) == num_vertices:
            values = gltf.read_accessor(index)
            if name == "COLOR_0" and values.shape[1] >= 3:
                attributes.append(("colors", make_colors(Level.VERTEX, values[:, :3])))
            elif values.shape[1] == 1:
                attributes.append((name, make_numbers(Level.VERTEX, values[:, 0])))
    return attributes


def _compute_joint_transforms(
    gltf: GltfData, skin_index: int, world_transforms: Float[np.ndarray, "nodes 4 4"]
) -> Float[np.ndarray, "joints 4 4"]:
    skin = gltf.get_item("skins", skin_index)
    transforms = world_transforms[skin["joints"]]
    if "inverseBindMatrices" not in skin:
        return transforms
    inverse_bind_matrices = gltf.read_accessor(skin["inverseBindMatrices"]).reshape(-1, 4, 4).transpose(0, 2, 1)
    return transforms @ inverse_bind_matrices[: len(transforms)]


def _apply_skin(
    gltf: GltfData,
    accessors: dict[str, int],
    vertices: Float[np.ndarray, "vertices 3"],
    joint_transforms: Float[np.ndarray, "joints 4 4"],
) -> Float[np.ndarray, "vertices 3"]:
    """Computes linear blend skinning: the weighted mean of each vertex's positions under its joints."""
    weighted_sum, total_weights = np.zeros_like(vertices), np.zeros((len(vertices), 1))
    for name in accessors:
        if name.startswith("JOINTS_"):
            joints = gltf.read_accessor(accessors[name]).astype(np.int64)
            weights = gltf.read_accessor(accessors[name.replace("JOINTS", "WEIGHTS")])
            for joint_column, weight_column in zip(joints.T, weights.T, strict=True):
                transforms = joint_transforms[np.where(weight_column > 0, joint_column, 0)]
                positions = np.einsum("vij,vj->vi", transforms[:, :3, :3], vertices) + transforms[:, :3, 3]
                weighted_sum += weight_column[:, None] * positions
                total_weights += weight_column[:, None]
    return np.where(total_weights > 0, weighted_sum / total_weights, vertices)
