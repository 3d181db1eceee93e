"""`load_tfds` on data that TFDS itself has prepared on disk, shuffled and PNG-encoded."""

import io

import numpy as np
import PIL.Image
import pytest

from svdjax import datasets

tfds = pytest.importorskip("tensorflow_datasets")
DIGITS = datasets.load_digits()


class SvdjaxDigits(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "id": tfds.features.Text(),
            "image": tfds.features.Image(shape=(None, None, 1)),
            "label": tfds.features.ClassLabel(names=DIGITS.class_names),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        wide = np.pad(DIGITS.x_test[1], ((0, 0), (3, 3), (0, 0)))
        return {
            "train": self._generate_examples(DIGITS.x_train[:40], DIGITS.y_train[:40]),
            "test": self._generate_examples(DIGITS.x_test[:9], DIGITS.y_test[:9]),
            "ragged": self._generate_examples([DIGITS.x_test[0], wide], DIGITS.y_test[:2]),
            "secret": self._generate_examples(DIGITS.x_test[:2], [-1, -1]),
        }

    def _generate_examples(self, images, labels):
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            png = io.BytesIO()  # TFDS would encode an array with TensorFlow.
            PIL.Image.fromarray(image[..., 0]).save(png, "png")
            yield index, {"id": f"row_{index:05d}", "image": png.getvalue(), "label": int(label)}


@pytest.fixture(scope="module", autouse=True)
def offline():
    """Keeps TFDS from asking its cloud bucket about the data set."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        yield


@pytest.fixture(scope="module")
def directory(offline, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tfds")
    SvdjaxDigits(data_dir=directory, file_format="array_record").download_and_prepare()
    return directory


def test_records_come_back_in_their_original_order(directory):
    data = datasets.load_tfds("svdjax_digits", directory)
    np.testing.assert_array_equal(data.x_train, DIGITS.x_train[:40], strict=True)
    np.testing.assert_array_equal(data.y_train, DIGITS.y_train[:40], strict=True)
    np.testing.assert_array_equal(data.x_test, DIGITS.x_test[:9])
    assert data.class_names == DIGITS.class_names


def test_images_of_several_sizes_are_cropped_to_one(directory):
    data = datasets.load_tfds(
        "svdjax_digits", directory, splits=("train[:5]", "ragged"), image_size=8
    )
    assert len(data.x_train) == 5
    np.testing.assert_array_equal(data.x_test, DIGITS.x_test[:2])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"splits": ("train", "ragged")}, "pass image_size"),
        ({"splits": ("train", "secret")}, "no public labels"),
        ({"keys": ("image", "fine_label")}, r"among \['id', 'image', 'label'\]"),
    ],
)
def test_unusable_choices_are_named(directory, options, message):
    with pytest.raises(ValueError, match=message):
        datasets.load_tfds("svdjax_digits", directory, **options)


def test_absent_data_says_how_to_prepare_it(tmp_path):
    with pytest.raises(FileNotFoundError, match="Prepare it once"):
        datasets.load_tfds("svdjax_digits", tmp_path, download=False)
