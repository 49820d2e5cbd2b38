import io
import zipfile

import pytest

from meshmae_preprocess.errors import InputError

RELATIONSHIPS = """<Relationships><Relationship Target="/3D/3dmodel.model"
    Type="http://schemas.microsoft.com/3dmanufacturing/2013/01/3dmodel"/></Relationships>"""
PROPERTIES = """<basematerials id="8"><base name="steel" displaycolor="#102030"/>
    <base name="brass" displaycolor="#FFFF00FF"/></basematerials>
    <m:colorgroup id="9"><m:color color="#FF0000"/><m:color color="#0000FF"/></m:colorgroup>"""
ITEM = '<item objectid="1"/>'


def make_object(triangles=("",), attributes=""):
    vertices = '<vertex x="0" y="0" z="0"/><vertex x="1" y="0" z="0"/><vertex x="0" y="1" z="0"/>'
    faces = "".join(f'<triangle v1="0" v2="1" v3="2" {properties}/>' for properties in triangles)
    mesh = f"<mesh><vertices>{vertices}</vertices><triangles>{faces}</triangles></mesh>"
    return f'<object id="1" {attributes}>{mesh}</object>'


def make_assembly(object_id, components, attributes=""):
    children = "".join(f"<component {component}/>" for component in components)
    return f'<object id="{object_id}" {attributes}><components>{children}</components></object>'


def make_model(resources, items=ITEM):
    return (
        f'<model unit="inch" xmlns:m="m" xmlns:p="p"><resources>{resources}</resources><build>{items}</build></model>'
    )


def make_package(model, other_members=()):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in [("_rels/.rels", RELATIONSHIPS), ("3D/3dmodel.model", model), *other_members]:
            archive.writestr(name, text)
    return stream.getvalue()


def test_3mf_applies_component_and_item_transforms(read_data):
    components = [
        'objectid="1" transform="1 0 0 0 1 0 0 0 1 5 0 0"',
        'objectid="1" transform="-1 0 0 0 1 0 0 0 1 0 0 0"',
    ]
    resources = make_object() + make_assembly(2, components, 'name="pair"')
    items = '<item objectid="2" transform="0 1 0 -1 0 0 0 0 1 0 0 7"/>' + ITEM
    file = read_data(".3mf", make_package(make_model(resources, items)))
    assert file.mesh.vertices[file.mesh.faces].tolist() == [
        [[0, 5, 7], [0, 6, 7], [-1, 5, 7]],
        [[0, 0, 7], [-1, 0, 7], [0, -1, 7]],
        [[0, 0, 0], [1, 0, 0], [0, 1, 0]],
    ]
    assert file.attributes["groups"].names == ("pair", "object_1")
    assert file.attributes["groups"].values.tolist() == [0, 0, 1]


def test_3mf_reads_object_from_another_part(read_data):
    model = make_model(make_assembly(1, ['objectid="1" p:path="/3D/Objects/a%20b.model"']))
    other_part = ("3D/Objects/a b.model", make_model(make_object(attributes='name="gear"'), ""))
    assert read_data(".3mf", make_package(model, [other_part])).attributes["groups"].names == ("gear",)


def test_3mf_reads_materials_and_face_colors(read_data):
    resources = PROPERTIES + make_object(["", 'p1="0"', 'pid="9" p1="1"'], 'pid="8" pindex="1"')
    attributes = read_data(".3mf", make_package(make_model(resources))).attributes
    assert attributes["colors"].values.tolist() == [[255, 255, 0], [16, 32, 48], [0, 0, 255]]
    materials = attributes["materials"]
    assert [materials.names[index] for index in materials.values[:2]] == ["brass", "steel"] and not materials.valid[2]


def test_3mf_reads_corner_colors_as_vertex_colors(read_data):
    resources = PROPERTIES + make_object(['pid="9" p1="0" p2="1" p3="0"'])
    colors = read_data(".3mf", make_package(make_model(resources))).attributes["colors"]
    assert colors.level == "vertex" and colors.values.tolist() == [[255, 0, 0], [0, 0, 255], [255, 0, 0]]


def test_3mf_reads_deep_component_chain(read_data):
    transform = 'transform="1 0 0 0 1 0 0 0 1 0 0 1"'
    chain = "".join(make_assembly(index + 1, [f'objectid="{index}" {transform}']) for index in range(1, 2000))
    file = read_data(".3mf", make_package(make_model(make_object() + chain, '<item objectid="2000"/>')))
    assert file.mesh.vertices[:, 2].tolist() == [1999] * 3


def test_3mf_rejects_exponential_components(read_data):
    chain = "".join(make_assembly(index + 1, [f'objectid="{index}"'] * 2) for index in range(1, 60))
    with pytest.raises(InputError, match="exceed the limit"):
        read_data(".3mf", make_package(make_model(make_object() + chain, '<item objectid="60"/>')))


def test_3mf_rejects_zip_bomb(read_data, monkeypatch):
    monkeypatch.setattr("meshmae_preprocess.io.limits.MIN_EXPANSION_BYTES", 0)
    with pytest.raises(InputError, match="decoded bytes exceed the limit"):
        read_data(".3mf", make_package(make_model(make_object() + " " * 10**6)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (make_package(make_model(make_assembly(1, ['objectid="1"']))), "component of itself"),
        (make_package(make_model("")), "does not exist"),
        (make_package('<!DOCTYPE a [<!ENTITY b "c">]>' + make_model(make_object())), "DOCTYPE"),
        (make_package(make_model(make_object().replace('v3="2"', 'v3="3"'))), "out of range"),
        (make_package(make_model(make_object()))[:-30], "truncated"),
    ],
    ids=["cycle", "missing_object", "doctype", "vertex_index", "truncated"],
)
def test_3mf_rejects_invalid_package(read_data, data, cause):
    with pytest.raises(InputError, match=cause):
        read_data(".3mf", data)


def test_3mf_handles_corrupt_archive_and_model(generate_mutations, assert_valid_or_rejected):
    resources = PROPERTIES + make_object(['pid="8" p1="1"', ""]) + make_assembly(2, ['objectid="1"'])
    model = make_model(resources, '<item objectid="2" transform="1 0 0 0 1 0 0 0 1 0 0 1"/>').encode()
    for data in generate_mutations(make_package(model), 100):
        assert_valid_or_rejected(".3mf", data)
    for data in generate_mutations(model, 100):
        assert_valid_or_rejected(".3mf", make_package(data))
